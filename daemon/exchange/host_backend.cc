#include "daemon/exchange/host_backend.h"

#include <cstdlib>

#include "backends/fabric/transport.h"
#include "backends/gloo/backend.h"
#include "backends/oneccl/backend.h"
#include "backends/tcp/backend.h"
#include "platform/process.h"

namespace hvd {

absl::StatusOr<std::unique_ptr<Backend>> MakeHostBackend(const Settings& settings,
                                                         TransportOptions options,
                                                         KeyValueStore& store) {
  if (settings.use_oneccl) {
    const char* root = std::getenv("CCL_ROOT");  // It may differ between hosts.
    return MakeOneCclBackend(
        {FolderOf(kVersion) + "/hvd-oneccl", root ? root : "", options.address}, store);
  }
  options.tree_threshold_bytes = settings.tree_threshold_bytes;
  options.silence = settings.negotiation.silence_ticks * kTick;
  switch (settings.transport) {
    case TransportKind::kFabric:
      return fabric::MakeBackend(options, fabric::Options::FromEnvironment(), store);
    case TransportKind::kGloo:
      return MakeGlooBackend(options, store);
    case TransportKind::kTcp:
      return MakeTcpBackend(options, settings.tcp, store);
  }
  return absl::InternalError("an unknown transport");
}

}  // namespace hvd
