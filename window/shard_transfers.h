// Reductions of which each member gets only a part, its shard. In a reducescatter that is some rows
// of each tensor. In a reduce, the root's shard is everything.
#ifndef HVD_WINDOW_SHARD_TRANSFERS_H_
#define HVD_WINDOW_SHARD_TRANSFERS_H_

#include "window/transfer.h"

namespace hvd {

// Reduces those of the tasks' tensors that have this dtype.
std::unique_ptr<Transfer> MakeShardedReduction(const Viewpoint& viewpoint,
                                               std::span<const Task> tasks, DType dtype);

}  // namespace hvd

#endif  // HVD_WINDOW_SHARD_TRANSFERS_H_
