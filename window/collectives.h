// The collectives between sites, which the Exchange stage of a transfer calls and a back end
// implements. A site is a host for tensors in host memory, and a GPU for those in device memory.
// The ranks of a site have already been combined, so each site takes part once.
#ifndef HVD_WINDOW_COLLECTIVES_H_
#define HVD_WINDOW_COLLECTIVES_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "proto/types.h"

namespace hvd {

class Payload;  // In backends/payload.h.

// The sites of one process set.
struct Group {
  std::string name;          // The same on all sites, and never reused within a generation.
  std::vector<int> sites;    // Indices among all sites of the back end, ascending.
  std::vector<int> weights;  // How many of the set's ranks are at each site.
  int position = 0;          // This site's index in `sites`.
};

// Consecutive elements of one of a batch's tensors.
struct TensorRun {
  int tensor = -1;  // Its number among the batch's tensors of that dtype, or -1 for padding.
  int64_t first = 0, count = 0;
};

// What the data of a reduce-scatter is made of.
struct ScatteredTensors {
  int own_site = 0;
  // Gives runs that cover the data in order. None belongs to two sites.
  absl::FunctionRef<std::vector<TensorRun>()> runs;
};

// All sites of a group make the same calls in the same order, from one thread each, and get the
// same bits. Sites are named by their position in the group. After an error, every call fails.
class Collectives {
 public:
  virtual ~Collectives() = default;

  // In place. Average is for 16-bit floats alone: `data` is the mean over this site's ranks, and
  // becomes the mean over all. Adasum is not valid here.
  virtual absl::Status Allreduce(void* data, int64_t count, DType dtype, ReduceOp op) = 0;
  // An allreduce in host memory, in which the payload does the arithmetic, as a compressed tensor
  // must. Leaves the result in the payload's Wire().
  virtual absl::Status AllreducePayload(Payload& /*payload*/, int64_t /*units*/) {
    return absl::UnimplementedError("This back end carries no compressed tensors");
  }
  // An allreduce of which site i needs only the elements from offsets[i] to offsets[i + 1]. The
  // rest of its `data` becomes undefined. `offsets` begins with 0.
  virtual absl::Status ReduceScatter(void* data, std::span<const int64_t> offsets, DType dtype,
                                     ReduceOp op) {
    return Allreduce(data, offsets.back(), dtype, op);
  }
  // The same. Compression overrides it, because it remembers each tensor's rounding errors.
  virtual absl::Status ReduceScatterTensors(void* data, std::span<const int64_t> offsets,
                                            DType dtype, ReduceOp op,
                                            const ScatteredTensors& /*tensors*/) {
    return ReduceScatter(data, offsets, dtype, op);
  }
  // The same for a payload's units. It seals all but this site's own, which it only merges.
  virtual absl::Status ReduceScatterPayload(Payload& /*payload*/,
                                            std::span<const int64_t> /*offsets*/) {
    return absl::UnimplementedError("This back end carries no compressed tensors");
  }
  virtual absl::Status Broadcast(std::span<std::byte> data, int root) = 0;
  // Site i provides the bytes from offsets[i] to offsets[i + 1]. Every site gets all the bytes.
  virtual absl::Status Allgather(std::byte* data, std::span<const int64_t> offsets) = 0;
  // One span for each site, possibly empty. The spans at this site's position are ignored.
  virtual absl::Status Alltoall(std::span<const std::span<std::byte>> sends,
                                std::span<const std::span<std::byte>> receives) = 0;
};

}  // namespace hvd

#endif  // HVD_WINDOW_COLLECTIVES_H_
