// The argument of a kernel: many moves that differ only in where they read and write.
#ifndef HVD_BACKENDS_CUDA_LAUNCH_H_
#define HVD_BACKENDS_CUDA_LAUNCH_H_

#include <cstdint>

namespace hvd::cuda {

inline constexpr int kThreads = 256;
inline constexpr int kTileBytes = 16 << 10;  // What one block moves.

enum class Arithmetic : int32_t { kCopy, kSum, kMin, kMax, kProduct };

// Some elements of a tensor. If the tensor is contiguous, `dims` is 0 and `data` points to the
// first element. Otherwise Launch::numbers holds, from `layout` on, that element's index, the
// extents and the strides.
struct Part {
  char* data;  // Null reads as zeros, and is not written.
  int16_t layout, dims;
};

struct Span {
  Part input, output;
  char* rows;
  char* result;
  int64_t count;
};

struct Launch {
  static constexpr int kMaxSpans = 192, kMaxNumbers = 512;

  // These fields mean what they do in Move (window/mover.h).
  Arithmetic arithmetic;
  int32_t input_position;  // -1 if the tensor is no input.
  int32_t row_count;
  bool overwrite_rows;
  bool weighted;  // Each row is first multiplied by its entry at the start of `numbers`.
  int64_t row_bytes;
  double prescale, factor;
  int64_t divisor;

  int32_t span_count;
  uint32_t first_block[kMaxSpans];
  Span spans[kMaxSpans];
  int64_t numbers[kMaxNumbers];
};

}  // namespace hvd::cuda

#endif  // HVD_BACKENDS_CUDA_LAUNCH_H_
