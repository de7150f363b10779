// Turns a caller's request into an operation, refusing what is wrong with it.
#ifndef HVD_CLIENT_RUNTIME_PREPARE_H_
#define HVD_CLIENT_RUNTIME_PREPARE_H_

#include "absl/status/status.h"
#include "client/runtime/op.h"
#include "window/window.h"

namespace hvd {

// The part that needs no knowledge of the process set.
absl::Status Describe(const hvd_request& request, int job_size, Op& op);

// The rest: roots and splits.
absl::Status FitToSet(const Placement& placement, Op& op);

// Once the operation is scheduled as `item`: allocates its outputs, or checks the caller's. On an
// error it discards its results instead, so that the other ranks can finish.
absl::Status ProvideOutputs(const Item& item, const Placement& placement, int member, Op& op);

// Uninitialised and 64-byte aligned. The error gives the size.
absl::StatusOr<std::shared_ptr<std::byte>> AllocateOnHost(int64_t bytes);

// "<name>: <message>" as kInvalidArgument.
absl::Status Refuse(const Op& op, absl::string_view message);

}  // namespace hvd

#endif  // HVD_CLIENT_RUNTIME_PREPARE_H_
