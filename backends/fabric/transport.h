// Messages over the host's libfabric: InfiniBand, RoCE, EFA, Slingshot. See docs/rdma.md.
#ifndef HVD_BACKENDS_FABRIC_TRANSPORT_H_
#define HVD_BACKENDS_FABRIC_TRANSPORT_H_

#include <memory>

#include "backends/algorithms/transport.h"
#include "backends/algorithms/transport_options.h"
#include "backends/backend.h"
#include "backends/fabric/options.h"

namespace hvd::fabric {

// Returns at once. Loading libfabric and opening a device can take seconds, so the first Connect()
// does that. `store` must outlive the transport, and a failure or an abort cancels it.
std::unique_ptr<Transport> MakeTransport(const TransportOptions& job, const Options& options,
                                         KeyValueStore& store);

// Our algorithms on that transport.
std::unique_ptr<Backend> MakeBackend(const TransportOptions& job, const Options& options,
                                     KeyValueStore& store);

}  // namespace hvd::fabric

#endif  // HVD_BACKENDS_FABRIC_TRANSPORT_H_
