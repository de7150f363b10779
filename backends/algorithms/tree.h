// Collectives for small sizes, in about log2(N) steps.
//
// The sites are the corners of a hypercube. In step k each exchanges all that it knows with the
// corner that differs in bit k, so every site is the root of a binomial tree and no result has to
// travel back down. Where N is no power of two, the first corners hold two neighbours: a leader,
// which takes part, and a follower, which hands its data to the leader and gets the result back.
#ifndef HVD_BACKENDS_ALGORITHMS_TREE_H_
#define HVD_BACKENDS_ALGORITHMS_TREE_H_

#include <optional>
#include <span>
#include <vector>

#include "backends/algorithms/context.h"
#include "backends/payload.h"
#include "window/collectives.h"

namespace hvd {

class Tree {
 public:
  Tree(AlgorithmContext& context, const Group& group);

  std::vector<int> Peers() const;

  // An element's order of addition does not depend on where it lies in the payload.
  absl::Status Allreduce(Payload& payload, Range range);
  absl::Status Allgather(std::byte* data, std::span<const int64_t> offsets);
  absl::Status Broadcast(std::span<std::byte> data, int root);

 private:
  // An exchange with one other site.
  struct Step {
    int site = 0;
    Range mine, theirs;  // The positions whose data each side holds before the step.
    int my_ranks = 0, their_ranks = 0;
  };

  absl::Status Follow(std::span<const std::byte> share, std::span<std::byte> result);
  absl::Status Finish(std::span<const std::byte> result);

  AlgorithmContext& context_;
  int position_;
  std::optional<int> leader_;
  // If this site has a follower, the first step receives the follower's data and sends nothing.
  std::vector<Step> steps_;
  bool has_follower_ = false;
};

}  // namespace hvd

#endif  // HVD_BACKENDS_ALGORITHMS_TREE_H_
