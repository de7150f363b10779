#ifndef HVD_BACKENDS_ALGORITHMS_CONTEXT_H_
#define HVD_BACKENDS_ALGORITHMS_CONTEXT_H_

#include <cstddef>
#include <cstdint>
#include <vector>

#include "backends/algorithms/transport.h"

namespace hvd {

// Every site must use the same options.
struct AlgorithmOptions {
  // Collectives up to this size take the tree, larger ones a ring.
  int64_t tree_threshold_bytes = 64 << 10;
  // The largest message of a pipeline.
  int64_t segment_bytes = 256 << 10;
  // A larger allreduce takes several rounds, which bounds the scratch memory.
  int64_t round_bytes = 16 << 20;
  // Groups of more sites than this take the two-dimensional ring. At least 3.
  int largest_ring = 16;
  // Groups of up to this many sites connect all their pairs when they are opened.
  int largest_mesh = 16;
};

// A buffer that is reused from one collective to the next. Reserve() may discard its contents.
class Scratch {
 public:
  std::byte* Reserve(int64_t bytes) {
    if (std::ssize(memory_) < bytes) memory_ = std::vector<std::byte>(bytes);
    return memory_.data();
  }

 private:
  std::vector<std::byte> memory_;
};

// What all groups of one site share.
struct AlgorithmContext {
  Transport& transport;
  AlgorithmOptions options;
  Scratch incoming;
};

}  // namespace hvd

#endif  // HVD_BACKENDS_ALGORITHMS_CONTEXT_H_
