#ifndef HVD_LAUNCHER_CTL_JOBS_H_
#define HVD_LAUNCHER_CTL_JOBS_H_

#include "proto/status.pb.h"

namespace hvd::ctl {

// Adds the jobs that have an agent or an hvdrun on this machine. This user's jobs come with the
// status of their other hosts too.
void GatherJobs(wire::Overview& overview);

}  // namespace hvd::ctl

#endif  // HVD_LAUNCHER_CTL_JOBS_H_
