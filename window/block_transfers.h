// Allgather and alltoall, in which each member sends blocks of its own size. Every step carries the
// same fraction of each block, so that all links are busy throughout.
#ifndef HVD_WINDOW_BLOCK_TRANSFERS_H_
#define HVD_WINDOW_BLOCK_TRANSFERS_H_

#include "window/transfer.h"

namespace hvd {

std::unique_ptr<Transfer> MakeAllgather(const Viewpoint& viewpoint, const Task& task, int tensor);
std::unique_ptr<Transfer> MakeAlltoall(const Viewpoint& viewpoint, const Task& task);

}  // namespace hvd

#endif  // HVD_WINDOW_BLOCK_TRANSFERS_H_
