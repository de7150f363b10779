#ifndef HVD_DAEMON_EXCHANGE_LIBRARY_ENVIRONMENT_H_
#define HVD_DAEMON_EXCHANGE_LIBRARY_ENVIRONMENT_H_

#include <string>

#include "proto/records.h"

namespace hvd {

// Copies the first rank's settings into the agent's environment, where NCCL, CUDA and oneCCL read
// them. Call it once, while the process has no other thread.
void AdoptEnvironment(const Hello& hello, const std::string& address);

}  // namespace hvd

#endif  // HVD_DAEMON_EXCHANGE_LIBRARY_ENVIRONMENT_H_
