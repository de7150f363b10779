// A back end made of our own algorithms and any transport.
#ifndef HVD_BACKENDS_ALGORITHMS_BACKEND_H_
#define HVD_BACKENDS_ALGORITHMS_BACKEND_H_

#include <memory>

#include "backends/algorithms/context.h"
#include "backends/algorithms/transport.h"
#include "backends/backend.h"

namespace hvd {

// Its groups share the transport. So one thread at a time makes the calls of all groups, and any
// two sites make the calls that they share in the same order.
std::unique_ptr<Backend> MakeBackend(std::unique_ptr<Transport> transport,
                                     const AlgorithmOptions& options);

}  // namespace hvd

#endif  // HVD_BACKENDS_ALGORITHMS_BACKEND_H_
