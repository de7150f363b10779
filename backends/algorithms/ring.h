// Collectives for large sizes, in which each site sends only to the next.
//
// The data is cut into one slice for each of the N sites. In step k the site at position p sends
// slice p - 1 - k and receives slice p - 2 - k, modulo N. During the first N - 1 steps it adds its
// own share to what it receives, and so ends with the result for slice p: a reduce-scatter. During
// the next N - 1 it only passes results on: an allgather. Slices travel in segments, and a segment
// moves on as soon as it has arrived, so the link stays busy while a site is adding.
#ifndef HVD_BACKENDS_ALGORITHMS_RING_H_
#define HVD_BACKENDS_ALGORITHMS_RING_H_

#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "backends/algorithms/context.h"
#include "backends/payload.h"
#include "window/collectives.h"

namespace hvd {

// Needs at least two sites.
class Ring {
 public:
  Ring(AlgorithmContext& context, Group group) : context_(context), group_(std::move(group)) {}

  int size() const { return static_cast<int>(group_.sites.size()); }
  int position() const { return group_.position; }
  std::vector<int> Peers() const { return {Previous(), Next()}; }

  absl::Status Allreduce(Payload& payload, Range range);
  absl::Status ReduceScatter(Payload& payload, std::span<const Range> slices);
  absl::Status Allgather(Payload& payload, std::span<const Range> slices);
  absl::Status Broadcast(std::span<std::byte> data, int root);

 private:
  int Before(int distance) const { return (group_.position + 3 * size() - distance) % size(); }
  int Previous() const { return group_.sites[Before(1)]; }
  int Next() const { return group_.sites[Before(-1)]; }
  std::vector<Range> Segments(const Payload& payload, Range slice) const;
  absl::Status Run(Payload& payload, std::span<const Range> slices, int first_step, int end_step);

  AlgorithmContext& context_;
  Group group_;
};

// The two-dimensional ring: a reduce-scatter along each row, an allreduce of each slice along its
// column, and an allgather along the rows. It sends as many bytes as one ring, in about 4 sqrt(N)
// steps. Where the sites don't fill a rectangle, the first rows have one more site, which owns an
// empty slice.
// Needs at least four sites.
class Grid {
 public:
  Grid(AlgorithmContext& context, const Group& group);

  std::vector<int> Peers() const;
  absl::Status Allreduce(Payload& payload, Range range);

 private:
  int columns_ = 0;
  std::optional<Ring> row_;
  std::optional<Ring> column_;
};

}  // namespace hvd

#endif  // HVD_BACKENDS_ALGORITHMS_RING_H_
