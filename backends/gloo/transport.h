#ifndef HVD_BACKENDS_GLOO_TRANSPORT_H_
#define HVD_BACKENDS_GLOO_TRANSPORT_H_

#include <memory>

#include "backends/algorithms/transport.h"
#include "backends/gloo/backend.h"

namespace hvd {

// Messages over Gloo's TCP pairs. A failure or an abort cancels `store`. From now on the process
// ignores SIGPIPE, which Gloo's writes to a dead peer would raise.
absl::StatusOr<std::unique_ptr<Transport>> MakeGlooTransport(const TransportOptions& options,
                                                             KeyValueStore& store);

}  // namespace hvd

#endif  // HVD_BACKENDS_GLOO_TRANSPORT_H_
