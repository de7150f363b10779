// What an allreduce moves and how it is summed, apart from the route that it takes.
#ifndef HVD_BACKENDS_ALGORITHMS_PAYLOAD_H_
#define HVD_BACKENDS_ALGORITHMS_PAYLOAD_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "backends/reduce/kernels.h"
#include "proto/types.h"

namespace hvd {

// Units from `begin` up to `end`. A unit is the least that can travel alone.
struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
  // The `index`th of `parts` nearly equal parts.
  Range Part(int64_t index, int64_t parts) const {
    return {begin + size() * index / parts, begin + size() * (index + 1) / parts};
  }
};

// A partial result from another site.
struct Contribution {
  const std::byte* wire = nullptr;
  int ranks = 0;
  bool comes_first = true;  // Whether it is the left operand.
};

// Bytes that travel as they are. Subclasses add the arithmetic.
class Payload {
 public:
  Payload(void* wire, int64_t unit_bytes)
      : wire_(static_cast<std::byte*>(wire)), unit_bytes_(unit_bytes) {}
  virtual ~Payload() = default;

  int64_t unit_bytes() const { return unit_bytes_; }
  std::span<std::byte> Wire(Range range) const {
    return {wire_ + range.begin * unit_bytes_, static_cast<size_t>(range.size() * unit_bytes_)};
  }
  // Brings Wire(range) up to date with this site's partial result.
  virtual void Seal(Range /*range*/) {}
  // Adds `other` to this site's partial result, which covers `ranks` ranks.
  virtual void Merge(Range /*range*/, int /*ranks*/, const Contribution& /*other*/) {}

 private:
  std::byte* wire_;
  int64_t unit_bytes_;
};

// Elements that are reduced in their own type.
class ElementPayload final : public Payload {
 public:
  ElementPayload(void* data, DType dtype, ReduceOp op)
      : Payload(data, SizeOf(dtype)), dtype_(dtype), op_(op) {}

  void Merge(Range range, int ranks, const Contribution& other) override {
    void* const mine = Wire(range).data();
    if (op_ == ReduceOp::kAverage) {
      return MergeMeans(dtype_, mine, ranks, other.wire, other.ranks, mine, range.size());
    }
    // The order decides which of two zeros a Min or a Max keeps.
    const std::array<const void*, 2> inputs = {other.comes_first ? other.wire : mine,
                                               other.comes_first ? mine : other.wire};
    Reduce(dtype_, op_, inputs, {&mine, 1}, range.size());
  }

 private:
  DType dtype_;
  ReduceOp op_;
};

}  // namespace hvd

#endif  // HVD_BACKENDS_ALGORITHMS_PAYLOAD_H_
