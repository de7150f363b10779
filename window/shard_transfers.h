// Collectives in which each member owns a part of the elements, its shard. In a reducescatter that
// is some rows of each tensor. In a reduce, the root's shard is everything. The kinds with shares
// say themselves who owns what.
#ifndef HVD_WINDOW_SHARD_TRANSFERS_H_
#define HVD_WINDOW_SHARD_TRANSFERS_H_

#include "window/transfer.h"

namespace hvd {

// Moves those of the tasks' tensors that have this dtype.
std::unique_ptr<Transfer> MakeShardedTransfer(const Viewpoint& viewpoint,
                                              std::span<const Task> tasks, DType dtype);

}  // namespace hvd

#endif  // HVD_WINDOW_SHARD_TRANSFERS_H_
