#ifndef HVD_WINDOW_TENSOR_VIEW_H_
#define HVD_WINDOW_TENSOR_VIEW_H_

#include <cstddef>
#include <cstdint>
#include <span>

#include "proto/request.h"

namespace hvd {

// A rank's own memory, whose elements are numbered in row-major order whatever its strides.
struct TensorView {
  std::byte* data = nullptr;  // Null reads as zeros, and discards what is written.
  // Adjacent dimensions are merged where possible. Both are empty if the elements are contiguous.
  Dims extents, strides;

  // `strides` is in elements, or null for row-major.
  static TensorView Of(void* data, std::span<const int64_t> shape, const int64_t* strides);

  bool contiguous() const { return extents.empty(); }
  bool operator==(const TensorView&) const = default;
  // Whether a stride of 0 gives several elements one address.
  bool IsExpanded() const;

  // Copy `count` elements, from number `first` on, to or from a buffer in host memory.
  void Read(int64_t first, int64_t count, int64_t element_bytes, std::byte* to) const;
  void Write(int64_t first, int64_t count, int64_t element_bytes, const std::byte* from) const;
};

// One tensor of a collective.
struct Operand {
  TensorView input, output;
};

}  // namespace hvd

#endif  // HVD_WINDOW_TENSOR_VIEW_H_
