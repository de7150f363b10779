#include "tests/backends/numbers.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <random>

namespace hvd {
namespace {

struct HalfFormat {
  explicit HalfFormat(DType dtype)
      : fraction_bits(dtype == DType::kFloat16 ? 10 : 7),
        bias(dtype == DType::kFloat16 ? 15 : 127),
        infinity((2 * bias + 1) << fraction_bits) {}

  double Decode(int bits) const {
    const int magnitude = bits & 0x7fff;
    const int exponent = std::max(magnitude >> fraction_bits, 1);
    const int significand = magnitude - ((exponent - 1) << fraction_bits);
    double value = std::ldexp(significand, exponent - bias - fraction_bits);
    if (magnitude >= infinity) value = magnitude == infinity ? INFINITY : NAN;
    return bits & 0x8000 ? -value : value;
  }

  int Encode(double value) const {
    if (std::isnan(value)) return infinity | 1 << (fraction_bits - 1);
    const double size = std::min(std::abs(value), std::ldexp(2, bias));
    const int exponent = std::max(std::ilogb(size), 1 - bias);
    const int significand = static_cast<int>(std::rint(std::ldexp(size, fraction_bits - exponent)));
    return (std::signbit(value) ? 0x8000 : 0) |
           (((exponent + bias - 1) << fraction_bits) + significand);
  }

  int fraction_bits, bias, infinity;
};

bool IsSigned(DType dtype) { return dtype <= DType::kInt64 && static_cast<int>(dtype) % 2 == 1; }

// Sign-extended if the type is signed.
uint64_t GetBits(DType dtype, const Bytes& data, int64_t index) {
  uint64_t bits = 0;
  std::memcpy(&bits, &data[index * SizeOf(dtype)], SizeOf(dtype));
  const int64_t unused = 64 - 8 * SizeOf(dtype);
  return IsSigned(dtype) ? static_cast<int64_t>(bits << unused) >> unused : bits;
}

void PutBits(DType dtype, Bytes& data, int64_t index, uint64_t bits) {
  std::memcpy(&data[index * SizeOf(dtype)], &bits, SizeOf(dtype));
}

template <typename T>
T Apply(ReduceOp op, T a, T b) {
  if (op == ReduceOp::kSum) return a + b;
  if (op == ReduceOp::kProduct) return a * b;
  if (std::isnan(b)) return b;
  return op == ReduceOp::kMin ? std::min(a, b) : std::max(a, b);
}

template <typename T>
T ReduceFloats(DType dtype, ReduceOp op, const std::vector<Bytes>& inputs, int64_t index) {
  auto total = static_cast<T>(Get(dtype, inputs[0], index));
  for (size_t i = 1; i < inputs.size(); ++i) {
    total = Apply(op, total, static_cast<T>(Get(dtype, inputs[i], index)));
  }
  return total;
}

uint64_t ReduceIntegers(DType dtype, ReduceOp op, const std::vector<Bytes>& inputs, int64_t index) {
  const bool by_sign = IsSigned(dtype) && (op == ReduceOp::kMin || op == ReduceOp::kMax);
  uint64_t total = GetBits(dtype, inputs[0], index);
  for (size_t i = 1; i < inputs.size(); ++i) {
    const uint64_t next = GetBits(dtype, inputs[i], index);
    total = by_sign ? Apply(op, static_cast<int64_t>(total), static_cast<int64_t>(next))
                    : Apply(op, total, next);
  }
  return dtype == DType::kBool ? total != 0 : total;
}

}  // namespace

Bytes RandomBytes(int64_t size, uint64_t seed) {
  std::mt19937_64 random(seed);
  Bytes bytes(size);
  for (int64_t at = 0; at < size; at += 8) {
    const uint64_t word = random();
    std::memcpy(&bytes[at], &word, std::min<int64_t>(8, size - at));
  }
  return bytes;
}

double Get(DType dtype, const Bytes& data, int64_t index) {
  const uint64_t bits = GetBits(dtype, data, index);
  if (IsHalf(dtype)) return HalfFormat(dtype).Decode(static_cast<int>(bits));
  if (dtype == DType::kFloat32) return __builtin_bit_cast(float, static_cast<uint32_t>(bits));
  if (dtype == DType::kFloat64) return __builtin_bit_cast(double, bits);
  return IsSigned(dtype) ? static_cast<double>(static_cast<int64_t>(bits))
                         : static_cast<double>(bits);
}

void Put(DType dtype, Bytes& data, int64_t index, double value) {
  if (std::isnan(value)) value = std::numeric_limits<double>::quiet_NaN();
  uint64_t bits = __builtin_bit_cast(uint64_t, value);
  if (IsHalf(dtype)) bits = HalfFormat(dtype).Encode(value);
  if (dtype == DType::kFloat32) bits = __builtin_bit_cast(uint32_t, static_cast<float>(value));
  if (!IsFloat(dtype)) bits = dtype == DType::kBool ? value > 0 : static_cast<int64_t>(value);
  PutBits(dtype, data, index, bits);
}

Bytes Encode(DType dtype, const std::vector<double>& values) {
  Bytes data(values.size() * SizeOf(dtype));
  for (int64_t i = 0; i < std::ssize(values); ++i) Put(dtype, data, i, values[i]);
  return data;
}

Bytes ReferenceReduce(DType dtype, ReduceOp op, const std::vector<Bytes>& inputs,
                      double multiplier) {
  Bytes result(inputs[0].size());
  for (int64_t i = 0; i < std::ssize(result) / SizeOf(dtype); ++i) {
    if (dtype == DType::kFloat64) {
      Put(dtype, result, i, ReduceFloats<double>(dtype, op, inputs, i) * multiplier);
    } else if (IsFloat(dtype)) {
      Put(dtype, result, i,
          ReduceFloats<float>(dtype, op, inputs, i) * static_cast<float>(multiplier));
    } else {
      PutBits(dtype, result, i, ReduceIntegers(dtype, op, inputs, i));
    }
  }
  return result;
}

}  // namespace hvd
