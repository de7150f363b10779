// Collectives between hosts over Gloo's TCP transport.
#ifndef HVD_BACKENDS_GLOO_BACKEND_H_
#define HVD_BACKENDS_GLOO_BACKEND_H_

#include <memory>

#include "backends/algorithms/transport_options.h"
#include "backends/backend.h"

namespace hvd {

// Connects nothing and so returns at once. `store` must outlive the back end, and a failure or an
// abort cancels it. One thread at a time calls the back end and all its groups.
absl::StatusOr<std::unique_ptr<Backend>> MakeGlooBackend(const TransportOptions& options,
                                                         KeyValueStore& store);

}  // namespace hvd

#endif  // HVD_BACKENDS_GLOO_BACKEND_H_
