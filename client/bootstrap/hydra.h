// MPICH's mpirun, whose variables name neither the job nor a host. Its PMI socket does.
#ifndef HVD_CLIENT_BOOTSTRAP_HYDRA_H_
#define HVD_CLIENT_BOOTSTRAP_HYDRA_H_

#include <sys/types.h>

#include <optional>
#include <string>

namespace hvd {

// The process that started this machine's ranks. Empty if this process has no PMI socket to it.
std::optional<pid_t> HydraProxy();
// The first `proposal` that any rank of the job has made, or nothing without a PMI socket. A
// proposal must have no space or '='.
std::optional<std::string> AgreeThroughHydra(const std::string& proposal);

}  // namespace hvd

#endif  // HVD_CLIENT_BOOTSTRAP_HYDRA_H_
