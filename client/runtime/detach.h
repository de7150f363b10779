#ifndef HVD_CLIENT_RUNTIME_DETACH_H_
#define HVD_CLIENT_RUNTIME_DETACH_H_

#include "client/runtime/op.h"

namespace hvd {

// Makes an operation that waits for other ranks independent of the caller's tensors: it gets its
// own copy of the inputs, and will discard its results. Returns false if that is not possible,
// as when bytes are already moving. The caller must have the turn.
bool DetachFromCaller(Op& op);

}  // namespace hvd

#endif  // HVD_CLIENT_RUNTIME_DETACH_H_
