#ifndef HVD_BACKENDS_ELEMENT_PAYLOAD_H_
#define HVD_BACKENDS_ELEMENT_PAYLOAD_H_

#include <array>

#include "backends/payload.h"
#include "window/reduce/kernels.h"

namespace hvd {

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

#endif  // HVD_BACKENDS_ELEMENT_PAYLOAD_H_
