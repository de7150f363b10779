#include "window/reduce/kernels.h"

#include <cmath>
#include <cstring>
#include <limits>
#include <type_traits>

#include "window/reduce/loops.h"

namespace hvd {
namespace {

const Loops& Fastest() {
  static const Loops& loops = *SupportedLoops().back();
  return loops;
}

// Restores IEEE arithmetic for a scope. Frameworks make their threads flush subnormals to zero.
class StandardArithmetic {
 public:
  StandardArithmetic() : saved_(Read()) {
    if (saved_ & kModes) Write(saved_ & ~kModes);
  }
  ~StandardArithmetic() {
    if (saved_ & kModes) Write(saved_);
  }
  StandardArithmetic(const StandardArithmetic&) = delete;
  StandardArithmetic& operator=(const StandardArithmetic&) = delete;

 private:
  // The bits of the control register that choose flushing and the direction of rounding.
#if defined(__x86_64__)
  using Control = uint32_t;
  static constexpr Control kModes = 0xe040;
  static Control Read() { return __builtin_ia32_stmxcsr(); }
  static void Write(Control control) { asm volatile("ldmxcsr %0" : : "m"(control) : "memory"); }
#elif defined(__aarch64__)
  using Control = uint64_t;
  static constexpr Control kModes = 0x1c80000;
  static Control Read() {
    Control control = 0;
    asm volatile("mrs %0, fpcr" : "=r"(control));
    return control;
  }
  static void Write(Control control) { asm volatile("msr fpcr, %0" : : "r"(control) : "memory"); }
#else
#error "hvd runs on x86-64 and AArch64."
#endif

  const Control saved_;
};

void CopyToAll(const void* source, std::span<void* const> outputs, int64_t bytes) {
  for (void* output : outputs) {
    if (output != source) std::memcpy(output, source, bytes);
  }
}

// Truncates, modulo 2^64. A cast alone is undefined out of range, and processors differ there.
uint64_t Wrapped(double value) {
  if (std::abs(value) < 0x1p63) return static_cast<uint64_t>(static_cast<int64_t>(value));
  if (!std::isfinite(value)) return 0;
  const auto magnitude = static_cast<uint64_t>(std::fmod(std::abs(value), 0x1p64));
  return value < 0 ? -magnitude : magnitude;
}

template <typename T>
void ScaleAs(void* data, int64_t count, Scale scale) {
  using Wide = std::conditional_t<std::is_signed_v<T>, int64_t, uint64_t>;
  const auto divisor = static_cast<double>(scale.divisor);
  for (T& value : std::span(static_cast<T*>(data), count)) {
    value = scale.factor == 1
                ? static_cast<T>(static_cast<Wide>(value) / static_cast<Wide>(scale.divisor))
                : static_cast<T>(Wrapped(static_cast<double>(value) * scale.factor / divisor));
  }
}

void ScaleIntegers(DType dtype, void* data, int64_t count, Scale scale) {
  constexpr std::array kByDType = {ScaleAs<uint8_t>,  ScaleAs<int8_t>,   ScaleAs<uint16_t>,
                                   ScaleAs<int16_t>,  ScaleAs<uint32_t>, ScaleAs<int32_t>,
                                   ScaleAs<uint64_t>, ScaleAs<int64_t>};
  kByDType[static_cast<size_t>(dtype)](data, count, scale);
}

template <typename T>
void MultiplyComplex(std::span<const void* const> inputs, std::span<void* const> outputs,
                     int64_t count, T multiplier) {
  const auto finish = [multiplier](T part) {
    part *= multiplier;
    return std::isnan(part) ? std::numeric_limits<T>::quiet_NaN() : part;
  };
  for (int64_t at = 0; at < 2 * count; at += 2) {
    T real = static_cast<const T*>(inputs[0])[at];
    T imaginary = static_cast<const T*>(inputs[0])[at + 1];
    for (const void* input : inputs.subspan(1)) {
      const T* other = static_cast<const T*>(input) + at;
      const T next_real = real * other[0] - imaginary * other[1];
      imaginary = real * other[1] + imaginary * other[0];
      real = next_real;
    }
    for (void* output : outputs) {
      static_cast<T*>(output)[at] = finish(real);
      static_cast<T*>(output)[at + 1] = finish(imaginary);
    }
  }
}

}  // namespace

std::vector<const Loops*> SupportedLoops() {
  std::vector<const Loops*> supported = {&kBaselineLoops};
#ifdef __x86_64__
  __builtin_cpu_init();
  // Every processor with AVX2 has F16C too.
  if (__builtin_cpu_supports("avx2")) supported.push_back(&kAvx2Loops);
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    supported.push_back(&kAvx512Loops);
  }
#endif
  return supported;
}

void Reduce(DType dtype, ReduceOp op, std::span<const void* const> inputs,
            std::span<void* const> outputs, int64_t count, Scale scale) {
  if (count == 0 || outputs.empty()) return;
  if (inputs.size() == 1 && scale.IsIdentity()) {
    return CopyToAll(inputs[0], outputs, count * SizeOf(dtype));
  }
  const StandardArithmetic standard;
  const double multiplier = scale.factor / static_cast<double>(scale.divisor);
  Operands operands = {inputs.data(), outputs.data(), static_cast<int>(inputs.size()),
                       static_cast<int>(outputs.size()), count};
  if (IsComplex(dtype)) {
    const bool single = dtype == DType::kComplex64;
    if (op == ReduceOp::kProduct) {
      return single ? MultiplyComplex(inputs, outputs, count, static_cast<float>(multiplier))
                    : MultiplyComplex(inputs, outputs, count, multiplier);
    }
    dtype = single ? DType::kFloat32 : DType::kFloat64;
    operands.count *= 2;
  } else if (dtype == DType::kBool) {
    dtype = DType::kUint8;
    op = op == ReduceOp::kSum || op == ReduceOp::kMax ? ReduceOp::kMax : ReduceOp::kMin;
  } else if (!IsFloat(dtype) && !scale.IsIdentity()) {
    operands.output_count = 1;
    Fastest().reduce(dtype, op, operands, 1);
    ScaleIntegers(dtype, outputs[0], count, scale);
    return CopyToAll(outputs[0], outputs, count * SizeOf(dtype));
  }
  Fastest().reduce(dtype, op, operands, multiplier);
}

void MergeMeans(DType dtype, const void* a, int a_ranks, const void* b, int b_ranks, void* output,
                int64_t count) {
  const StandardArithmetic standard;
  const double ranks = static_cast<double>(a_ranks) + b_ranks;
  Fastest().weighted_sum(dtype, a, static_cast<float>(a_ranks / ranks), b,
                         static_cast<float>(b_ranks / ranks), output, count);
}

void Widen(DType dtype, const void* halves, float* floats, int64_t count) {
  const StandardArithmetic standard;
  Fastest().widen(dtype, halves, floats, count);
}

void Narrow(DType dtype, const float* floats, void* halves, int64_t count) {
  const StandardArithmetic standard;
  Fastest().narrow(dtype, floats, halves, count);
}

DotProducts Dot(DType dtype, const void* a, const void* b, int64_t count) {
  const StandardArithmetic standard;
  return Fastest().dot(dtype, a, b, count);
}

void Blend(DType dtype, double a_weight, void* a, double b_weight, const void* b, int64_t count) {
  const StandardArithmetic standard;
  Fastest().blend(dtype, a_weight, a, b_weight, b, count);
}

}  // namespace hvd
