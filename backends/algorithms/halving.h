// A reduce-scatter in about log2(N) steps, which sends no more than a ring, for any N.
//
// The site at position p starts with partial results for N slices, numbered from its own: p, p + 1
// and so on, modulo N. In each step it holds the first h of these, and keeps k = ceil(h / 2). It
// sends the rest to the site at p + k, whose first slices they are, and adds what the site at p - k
// sends to its own first slices. So each slice but its own leaves a site exactly once.
#ifndef HVD_BACKENDS_ALGORITHMS_HALVING_H_
#define HVD_BACKENDS_ALGORITHMS_HALVING_H_

#include <span>
#include <vector>

#include "backends/algorithms/context.h"
#include "backends/payload.h"
#include "window/collectives.h"

namespace hvd {

class Halving {
 public:
  Halving(AlgorithmContext& context, Group group);

  // Connects to its peers when it is first called. `slices` lie end to end, one for each site.
  absl::Status ReduceScatter(Payload& payload, std::span<const Range> slices);

 private:
  int Wrap(int position) const { return (position + size_) % size_; }
  absl::Status Connect();
  // How many ranks the site at `position` has in its slice number `slice`, before step `step`.
  int RanksBefore(size_t step, int position, int slice) const;

  AlgorithmContext& context_;
  const Group group_;
  const int size_;
  std::vector<int> held_;  // How many slices a site holds before each step, and then 1.
  bool connected_ = false;
};

}  // namespace hvd

#endif  // HVD_BACKENDS_ALGORITHMS_HALVING_H_
