// Collectives between hosts over plain sockets, which the calling thread drives itself.
#ifndef HVD_BACKENDS_TCP_BACKEND_H_
#define HVD_BACKENDS_TCP_BACKEND_H_

#include <memory>

#include "backends/algorithms/transport.h"
#include "backends/algorithms/transport_options.h"
#include "backends/backend.h"
#include "backends/tcp/paths.h"

namespace hvd {

// These connect nothing and so return at once. `store` must outlive the result, and a failure or an
// abort cancels it.
absl::StatusOr<std::unique_ptr<Transport>> MakeTcpTransport(const TransportOptions& options,
                                                            const TcpOptions& tcp,
                                                            KeyValueStore& store);
absl::StatusOr<std::unique_ptr<Backend>> MakeTcpBackend(const TransportOptions& options,
                                                        const TcpOptions& tcp,
                                                        KeyValueStore& store);

}  // namespace hvd

#endif  // HVD_BACKENDS_TCP_BACKEND_H_
