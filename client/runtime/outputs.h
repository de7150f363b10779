#ifndef HVD_CLIENT_RUNTIME_OUTPUTS_H_
#define HVD_CLIENT_RUNTIME_OUTPUTS_H_

#include <cstddef>
#include <memory>

#include "absl/status/statusor.h"
#include "client/runtime/process_set.h"

namespace hvd {

// Allocates the outputs of an operation that is scheduled as `item`, or checks the caller's. On an
// error it sets the operation's status and has its results discarded, so that the other ranks can
// still finish. Does nothing the second time.
void ProvideOutputs(const Item& item, const ProcessSet& set, Op& op);

// Whether the library is to allocate large outputs whose size needs no word from other ranks.
bool ShouldReserveOutputs(const Op& op);
// Allocates those before the operation is submitted. If that fails, the request says so.
void ReserveOutputs(const ProcessSet& set, Op& op);

// From now on the operation reads a copy of that input, which must be on the CPU.
absl::Status CopyInput(int index, Op& op);

// Uninitialised and 64-byte aligned. The error gives the size.
absl::StatusOr<std::shared_ptr<std::byte>> AllocateOnHost(int64_t bytes);

}  // namespace hvd

#endif  // HVD_CLIENT_RUNTIME_OUTPUTS_H_
