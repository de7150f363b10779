// What the agent tells users about the network that carries CPU tensors.
#ifndef HVD_DAEMON_EXCHANGE_NETWORK_REPORT_H_
#define HVD_DAEMON_EXCHANGE_NETWORK_REPORT_H_

#include <string>

#include "daemon/log.h"
#include "daemon/settings.h"
#include "rendezvous/generation.h"

namespace hvd {

// Adds the speed of the links that an agent on `address` would use. Rank 0's variables hold for the
// whole job, so all hosts then choose the same transport.
Variables WithLinkSpeed(Variables variables, const std::string& address);

// Once in a job, on its first host, and only if the user has not chosen TCP.
void WarnOfIdleRdma(const Generation& generation, int host, const Settings& settings,
                    const Log& log);

// The two reports are lines of `name=value`, for hvdctl doctor and hvdrun --check-build. They are
// about a job that has this process's environment.

// `transport` and `rdma_devices`, or `error`.
std::string ReportTransport(const std::string& address);
// `version` if libfabric loads. Then `provider`, `device` and `is_rdma` for an agent at `address`,
// or `error`.
std::string ReportFabric(const std::string& address);

}  // namespace hvd

#endif  // HVD_DAEMON_EXCHANGE_NETWORK_REPORT_H_
