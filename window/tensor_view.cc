#include "window/tensor_view.h"

#include <algorithm>
#include <array>
#include <cstring>

namespace hvd {
namespace {

// On AMD's Zen 3 and 4, the memcpy() of glibc before 2.40 is several times slower if the target
// lies just behind the source within a page. A large array from malloc() lies so behind a window.
void CopyBytes(std::byte* to, const std::byte* from, int64_t bytes) {
  constexpr int64_t kLine = 64;
  const uintptr_t lag =
      (reinterpret_cast<uintptr_t>(to) - reinterpret_cast<uintptr_t>(from)) % 4096;
  const bool is_slow = lag < 32 && reinterpret_cast<uintptr_t>(to) % 32 != 0;
  int64_t done = 0;
  for (; is_slow && done + kLine <= bytes; done += kLine) {
    std::memcpy(to + done, from + done, kLine);
    asm volatile("");  // Keeps the compiler from making one call of this loop.
  }
  std::memcpy(to + done, from + done, bytes - done);
}

template <size_t kBytes>
void CopyEach(std::byte* to, int64_t to_step, const std::byte* from, int64_t from_step,
              int64_t count) {
  for (int64_t i = 0; i < count; ++i) std::memcpy(to + i * to_step, from + i * from_step, kBytes);
}

// `to_step` and `from_step` are the distances between elements, in bytes.
void CopyRun(std::byte* to, int64_t to_step, const std::byte* from, int64_t from_step,
             int64_t count, int64_t element_bytes) {
  if (to_step == from_step) {
    std::memcpy(to, from, count * element_bytes);
    return;
  }
  switch (element_bytes) {
    case 1:
      return CopyEach<1>(to, to_step, from, from_step, count);
    case 2:
      return CopyEach<2>(to, to_step, from, from_step, count);
    case 4:
      return CopyEach<4>(to, to_step, from, from_step, count);
    case 8:
      return CopyEach<8>(to, to_step, from, from_step, count);
    default:
      return CopyEach<16>(to, to_step, from, from_step, count);
  }
}

// Calls visit(offset, done, length) for each run along the last dimension, all in elements.
void ForEachRun(const TensorView& view, int64_t first, int64_t count, auto visit) {
  const int last = static_cast<int>(view.extents.size()) - 1;
  std::array<int64_t, kMaxDims> index{};
  int64_t offset = 0;
  for (int dim = last; dim >= 0; --dim) {
    index[dim] = first % view.extents[dim];
    first /= view.extents[dim];
    offset += index[dim] * view.strides[dim];
  }
  for (int64_t done = 0; done < count;) {
    const int64_t length = std::min(count - done, view.extents[last] - index[last]);
    visit(offset, done, length);
    done += length;
    index[last] += length;
    offset += length * view.strides[last];
    for (int dim = last; dim > 0 && index[dim] == view.extents[dim]; --dim) {
      offset += view.strides[dim - 1] - index[dim] * view.strides[dim];
      index[dim] = 0;
      ++index[dim - 1];
    }
  }
}

}  // namespace

TensorView TensorView::Of(void* data, std::span<const int64_t> shape, const int64_t* strides) {
  TensorView view;
  view.data = static_cast<std::byte*>(data);
  if (!strides || std::ranges::count(shape, 0) > 0) return view;
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    if (shape[dim] == 1) continue;
    if (!view.contiguous() && view.strides.back() == strides[dim] * shape[dim]) {
      view.extents.back() *= shape[dim];
      view.strides.back() = strides[dim];
    } else {
      view.extents.push_back(shape[dim]);
      view.strides.push_back(strides[dim]);
    }
  }
  if (view.strides.size() == 1 && view.strides[0] == 1) {
    view.extents.pop_back();
    view.strides.pop_back();
  }
  return view;
}

bool TensorView::IsExpanded() const { return std::ranges::count(strides, 0) > 0; }

void TensorView::Read(int64_t first, int64_t count, int64_t element_bytes, std::byte* to) const {
  if (!data) {
    std::memset(to, 0, count * element_bytes);
  } else if (contiguous()) {
    CopyBytes(to, data + first * element_bytes, count * element_bytes);
  } else {
    ForEachRun(*this, first, count, [&](int64_t offset, int64_t done, int64_t length) {
      CopyRun(to + done * element_bytes, element_bytes, data + offset * element_bytes,
              strides.back() * element_bytes, length, element_bytes);
    });
  }
}

void TensorView::Write(int64_t first, int64_t count, int64_t element_bytes,
                       const std::byte* from) const {
  if (!data) return;
  if (contiguous()) {
    CopyBytes(data + first * element_bytes, from, count * element_bytes);
  } else {
    ForEachRun(*this, first, count, [&](int64_t offset, int64_t done, int64_t length) {
      CopyRun(data + offset * element_bytes, strides.back() * element_bytes,
              from + done * element_bytes, element_bytes, length, element_bytes);
    });
  }
}

}  // namespace hvd
