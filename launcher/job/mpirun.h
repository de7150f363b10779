// horovodrun --mpi, for programs that use MPI beside hvd: mpirun starts the ranks.
#ifndef HVD_LAUNCHER_JOB_MPIRUN_H_
#define HVD_LAUNCHER_JOB_MPIRUN_H_

#include "absl/status/status.h"
#include "launcher/options/options.h"

namespace hvd::launcher {

// Replaces this process with mpirun. Returns only if that can't be done.
absl::Status BecomeMpirun(const Options& options);

}  // namespace hvd::launcher

#endif  // HVD_LAUNCHER_JOB_MPIRUN_H_
