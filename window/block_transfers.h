// Allgather, alltoall, gather and scatter, in which members send blocks of their own sizes. Every
// step carries the same fraction of each block, so that all links are busy throughout. The block
// that a member keeps goes straight from its input to its output.
#ifndef HVD_WINDOW_BLOCK_TRANSFERS_H_
#define HVD_WINDOW_BLOCK_TRANSFERS_H_

#include "window/transfer.h"

namespace hvd {

// Moves one of the task's tensors.
std::unique_ptr<Transfer> MakeBlockTransfer(const Viewpoint& viewpoint, const Task& task,
                                            int tensor);

}  // namespace hvd

#endif  // HVD_WINDOW_BLOCK_TRANSFERS_H_
