// Slow and plain arithmetic on elements of any real type, against which the kernels are checked.
#ifndef HVD_TESTS_BACKENDS_NUMBERS_H_
#define HVD_TESTS_BACKENDS_NUMBERS_H_

#include <cstddef>
#include <cstdint>
#include <vector>

#include "proto/types.h"

namespace hvd {

using Bytes = std::vector<std::byte>;

Bytes RandomBytes(int64_t size, uint64_t seed);

// The value of one float, integer or bool.
double Get(DType dtype, const Bytes& data, int64_t index);
// Floats round to nearest even, and integers wrap.
void Put(DType dtype, Bytes& data, int64_t index, double value);
Bytes Encode(DType dtype, const std::vector<double>& values);

// inputs[0] op inputs[1] op ..., as kernels.h promises it. Integers ignore `multiplier`.
Bytes ReferenceReduce(DType dtype, ReduceOp op, const std::vector<Bytes>& inputs,
                      double multiplier = 1);

}  // namespace hvd

#endif  // HVD_TESTS_BACKENDS_NUMBERS_H_
