#ifndef HVD_CLIENT_RUNTIME_ADASUM_H_
#define HVD_CLIENT_RUNTIME_ADASUM_H_

#include <functional>
#include <vector>

#include "client/runtime/op.h"

namespace hvd {

struct AdasumJob {
  RequestPtr request;
  OpPtr op;  // Null for a joined rank, which contributes zeros.
  int rank = 0;
  // The leaves of the tree, a power of two of them. Each is the mean of the listed ranks' tensors.
  std::vector<std::vector<int>> leaves;
  // Submits a step. The step's on_done must be called exactly once, even if the step is refused.
  std::function<void(const OpPtr&)> submit;
  std::function<void(const absl::Status&)> on_done;
};

// Builds Adasum from other collectives, since its dot products span whole tensors and so can't
// stream through a window. An alltoall gives each rank one slice of all the ranks' tensors; each
// level of the tree then needs only an allreduce of dot products; an allgather joins the slices.
void StartAdasum(AdasumJob job);

}  // namespace hvd

#endif  // HVD_CLIENT_RUNTIME_ADASUM_H_
