#include "daemon/node/services.h"

#include <csignal>

#include "daemon/node/systemd.h"

namespace hvd {

std::optional<int> RunService(const std::string& mode) {
  absl::Status (*const serve)() = mode == "node"                ? ServeNode
                                  : mode == "rendezvous"        ? ServeCluster
                                  : mode == "--serve-job"       ? ServeDriver
                                  : mode == "--serve-ranks"     ? ServeRanks
                                  : mode == "--job-credentials" ? PrintJobCredentials
                                                                : nullptr;
  if (serve == nullptr) return std::nullopt;
  signal(SIGPIPE, SIG_IGN);
  const absl::Status status = serve();
  if (!status.ok()) Journal(LOG_ERR, status.message());
  return status.ok() ? 0 : 1;
}

}  // namespace hvd
