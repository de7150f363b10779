// The variables that torchrun gives its workers, by which PyTorch and the libraries on it find a
// job.
#ifndef HVD_LAUNCHER_JOB_TORCHRUN_H_
#define HVD_LAUNCHER_JOB_TORCHRUN_H_

#include <string>

#include "launcher/options/options.h"
#include "platform/settings.h"

namespace hvd::launcher {

// Whether rank 0's supervisor is to serve PyTorch's store. Otherwise rank 0 does, if it needs one.
bool ServesStore(const Options& options);

struct TorchrunJob {
  std::string id;
  int restart_count = 0;
  int host_count = 0;
  Endpoint master;  // Rank 0's host. The port is 0 if no store is served.
};

// `placement` has the worker's own variables, and `host_number` counts its host from 0.
Variables TorchrunVariables(const Options& options, const TorchrunJob& job,
                            const Variables& placement, int host_number);

}  // namespace hvd::launcher

#endif  // HVD_LAUNCHER_JOB_TORCHRUN_H_
