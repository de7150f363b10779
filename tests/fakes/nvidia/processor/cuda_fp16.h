// Just enough of CUDA's language for hvd's kernels to compile for the processor.
#ifndef HVD_TESTS_FAKES_NVIDIA_PROCESSOR_CUDA_FP16_H_
#define HVD_TESTS_FAKES_NVIDIA_PROCESSOR_CUDA_FP16_H_

#include <algorithm>
#include <cmath>

#include "window/reduce/kernels.h"

#pragma GCC diagnostic ignored "-Wunknown-pragmas"
#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(threads)
#define __noinline__

using std::isfinite;
using std::min;

struct Index {
  unsigned x;
};
inline thread_local Index blockIdx, threadIdx;

template <hvd::DType kType>
struct SixteenBits {
  SixteenBits() = default;
  explicit SixteenBits(float value) { hvd::Narrow(kType, &value, &bits, 1); }
  explicit operator float() const {
    float value = 0;
    hvd::Widen(kType, &bits, &value, 1);
    return value;
  }
  uint16_t bits;
};
using __half = SixteenBits<hvd::DType::kFloat16>;

#endif  // HVD_TESTS_FAKES_NVIDIA_PROCESSOR_CUDA_FP16_H_
