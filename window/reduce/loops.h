// The inner loops behind kernels.h, of which there is one copy for each instruction set.
#ifndef HVD_WINDOW_REDUCE_LOOPS_H_
#define HVD_WINDOW_REDUCE_LOOPS_H_

#include <cstdint>
#include <vector>

#include "proto/types.h"
#include "window/reduce/kernels.h"

namespace hvd {

struct Operands {
  const void* const* inputs;
  void* const* outputs;
  int input_count;
  int output_count;
  int64_t count;
};

struct Loops {
  const char* name;
  // For real numbers and integers. Integers ignore `multiplier`.
  void (*reduce)(DType dtype, ReduceOp op, const Operands& operands, double multiplier);
  // For 16-bit floats, in float32.
  void (*weighted_sum)(DType dtype, const void* a, float a_weight, const void* b, float b_weight,
                       void* output, int64_t count);
  void (*widen)(DType dtype, const void* halves, float* floats, int64_t count);
  void (*narrow)(DType dtype, const float* floats, void* halves, int64_t count);
  DotProducts (*dot)(DType dtype, const void* a, const void* b, int64_t count);
  void (*blend)(DType dtype, double a_weight, void* a, double b_weight, const void* b,
                int64_t count);
};

// SSE2 on x86-64 and NEON on AArch64, which every such processor has.
extern const Loops kBaselineLoops;
#ifdef __x86_64__
extern const Loops kAvx2Loops;
extern const Loops kAvx512Loops;
#endif

// The copies of the loops that this processor can run, the fastest last.
std::vector<const Loops*> SupportedLoops();

}  // namespace hvd

#endif  // HVD_WINDOW_REDUCE_LOOPS_H_
