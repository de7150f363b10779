// Elementwise arithmetic on host memory. Every processor gives the same bits, whatever the calling
// thread's rounding and flushing modes, and a computed NaN is always the positive quiet one.
#ifndef HVD_WINDOW_REDUCE_KERNELS_H_
#define HVD_WINDOW_REDUCE_KERNELS_H_

#include <cstdint>
#include <span>

#include "proto/types.h"

namespace hvd {

// Multiplication by factor / divisor. Floats multiply by that quotient, rounded to the type in
// which they accumulate. Integers truncate toward zero, exactly so if the factor is 1.
struct Scale {
  double factor = 1;
  int64_t divisor = 1;

  constexpr bool IsIdentity() const { return factor == 1 && divisor == 1; }
};

// Writes scale * (inputs[0] op inputs[1] op ...) to every output, in one pass and in that order.
// `op` is Sum, Min, Max or Product. 16-bit floats accumulate in float32, integers wrap, and a NaN
// wins a Min or a Max. An output may be one of the inputs. Pointers need only their type's
// alignment.
void Reduce(DType dtype, ReduceOp op, std::span<const void* const> inputs,
            std::span<void* const> outputs, int64_t count, Scale scale = {});

// Merges two means of 16-bit floats, taken over `a_ranks` and `b_ranks` ranks. A sum of 16-bit
// floats could overflow, and dividing first would lose small values. `output` may be `a` or `b`.
void MergeMeans(DType dtype, const void* a, int a_ranks, const void* b, int b_ranks, void* output,
                int64_t count);

// Convert between float32 and the 16-bit float type `dtype`, rounding to nearest even.
void Widen(DType dtype, const void* halves, float* floats, int64_t count);
void Narrow(DType dtype, const float* floats, void* halves, int64_t count);

struct DotProducts {
  double ab = 0, aa = 0, bb = 0;
};
// For float types; computed in double.
DotProducts Dot(DType dtype, const void* a, const void* b, int64_t count);

// a = a_weight * a + b_weight * b, for float types; computed in double and rounded once.
void Blend(DType dtype, double a_weight, void* a, double b_weight, const void* b, int64_t count);

}  // namespace hvd

#endif  // HVD_WINDOW_REDUCE_KERNELS_H_
