#include "backends/gloo/backend.h"

#include "backends/algorithms/backend.h"
#include "backends/gloo/transport.h"
#include "platform/status_macros.h"

namespace hvd {

absl::StatusOr<std::unique_ptr<Backend>> MakeGlooBackend(const TransportOptions& options,
                                                         KeyValueStore& store) {
  HVD_ASSIGN_OR_RETURN(auto transport, MakeGlooTransport(options, store));
  return MakeBackend(std::move(transport), {.tree_threshold_bytes = options.tree_threshold_bytes});
}

}  // namespace hvd
