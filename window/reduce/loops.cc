// Compiled once for each instruction set. A tensor's last few elements pass through the same vector
// code as the others, so no result depends on where a tensor is cut.
#include "window/reduce/loops.h"

#include <cstdint>

#include "window/reduce/vectors.h"

namespace hvd {
namespace {

// Calls step(at, lanes) for each register's worth of the elements from `at` to `count`.
template <typename Element, typename Step>
[[gnu::always_inline]] inline void ForEachRegister(int64_t at, int64_t count, Step step) {
  for (; at + kLanes<Element> <= count; at += kLanes<Element>) step(at, kLanes<Element>);
  if (at < count) step(at, count - at);
}

// NOLINTBEGIN(misc-redundant-expression): b != b finds NaNs.
template <ReduceOp kOp, typename V>
V Combine(V a, V b) {
  if constexpr (kOp == ReduceOp::kMin) return ((b < a) | (b != b)) ? b : a;
  if constexpr (kOp == ReduceOp::kMax) return ((b > a) | (b != b)) ? b : a;
  if constexpr (kOp == ReduceOp::kProduct) return a * b;
  return a + b;
}
// NOLINTEND(misc-redundant-expression)

// Reduces kRegisters registers of `lanes` elements each. Without the pragmas, GCC keeps the partial
// results in memory.
template <typename Element, ReduceOp kOp, int kRegisters>
[[gnu::always_inline]] inline void ReduceAt(const Operands& operands, int64_t at, int64_t lanes,
                                            typename Element::Scalar multiplier) {
  Vector<typename Element::Scalar> totals[kRegisters];
  typename Element::Packed results[kRegisters];
  const void* first = operands.inputs[0];
#pragma GCC unroll 4
  for (int r = 0; r < kRegisters; ++r) totals[r] = Load<Element>(first, at + r * lanes, lanes);
  for (int i = 1; i < operands.input_count; ++i) {
    const void* input = operands.inputs[i];
#pragma GCC unroll 4
    for (int r = 0; r < kRegisters; ++r) {
      totals[r] = Combine<kOp>(totals[r], Load<Element>(input, at + r * lanes, lanes));
    }
  }
#pragma GCC unroll 4
  for (int r = 0; r < kRegisters; ++r) {
    if constexpr (Element::kIsFloat) totals[r] *= multiplier;
    results[r] = Element::Narrow(totals[r]);
  }
  for (int i = 0; i < operands.output_count; ++i) {
    void* output = operands.outputs[i];
#pragma GCC unroll 4
    for (int r = 0; r < kRegisters; ++r) Store<Element>(results[r], output, at + r * lanes, lanes);
  }
}

template <typename Element, ReduceOp kOp>
[[gnu::noinline]] void ReduceAll(const Operands& shared_operands, double exact_multiplier) {
  const Operands operands = shared_operands;  // A copy, which no store can alias.
  const auto multiplier =
      static_cast<typename Element::Scalar>(Element::kIsFloat ? exact_multiplier : 1);
  int64_t at = 0;
  if constexpr (Element::kIsFloat && kOp == ReduceOp::kSum) {
    constexpr int kRegisters = 4;
    constexpr int64_t kStride = kRegisters * kLanes<Element>;
    for (; at + kStride <= operands.count; at += kStride) {
      ReduceAt<Element, kOp, kRegisters>(operands, at, kLanes<Element>, multiplier);
    }
  }
  ForEachRegister<Element>(
      at, operands.count, [&](int64_t from, int64_t lanes) __attribute__((always_inline)) {
        ReduceAt<Element, kOp, 1>(operands, from, lanes, multiplier);
      });
}

// Signed integers add and multiply as unsigned ones, which wrap.
template <typename Element, typename Wrapping = Element>
void ReduceAs(ReduceOp op, const Operands& operands, double multiplier) {
  if (op == ReduceOp::kMin) return ReduceAll<Element, ReduceOp::kMin>(operands, multiplier);
  if (op == ReduceOp::kMax) return ReduceAll<Element, ReduceOp::kMax>(operands, multiplier);
  if (op == ReduceOp::kProduct)
    return ReduceAll<Wrapping, ReduceOp::kProduct>(operands, multiplier);
  ReduceAll<Wrapping, ReduceOp::kSum>(operands, multiplier);
}

void ReduceLoop(DType dtype, ReduceOp op, const Operands& operands, double multiplier) {
  switch (dtype) {
    case DType::kUint8:
      return ReduceAs<Integer<uint8_t>>(op, operands, multiplier);
    case DType::kInt8:
      return ReduceAs<Integer<int8_t>, Integer<uint8_t>>(op, operands, multiplier);
    case DType::kUint16:
      return ReduceAs<Integer<uint16_t>>(op, operands, multiplier);
    case DType::kInt16:
      return ReduceAs<Integer<int16_t>, Integer<uint16_t>>(op, operands, multiplier);
    case DType::kUint32:
      return ReduceAs<Integer<uint32_t>>(op, operands, multiplier);
    case DType::kInt32:
      return ReduceAs<Integer<int32_t>, Integer<uint32_t>>(op, operands, multiplier);
    case DType::kUint64:
      return ReduceAs<Integer<uint64_t>>(op, operands, multiplier);
    case DType::kInt64:
      return ReduceAs<Integer<int64_t>, Integer<uint64_t>>(op, operands, multiplier);
    case DType::kFloat16:
      return ReduceAs<Float16>(op, operands, multiplier);
    case DType::kBfloat16:
      return ReduceAs<Bfloat16>(op, operands, multiplier);
    case DType::kFloat32:
      return ReduceAs<Real<float>>(op, operands, multiplier);
    case DType::kFloat64:
      return ReduceAs<Real<double>>(op, operands, multiplier);
    default:
      __builtin_trap();
  }
}

template <typename Visitor>
auto VisitHalf(DType dtype, Visitor visit) {
  return dtype == DType::kFloat16 ? visit(Float16()) : visit(Bfloat16());
}

template <typename Visitor>
auto VisitFloat(DType dtype, Visitor visit) {
  if (dtype == DType::kFloat64) return visit(Real<double>());
  return dtype == DType::kFloat32 ? visit(Real<float>()) : VisitHalf(dtype, visit);
}

void WeightedSumLoop(DType dtype, const void* a, float a_weight, const void* b, float b_weight,
                     void* output, int64_t count) {
  VisitHalf(dtype, [=]<typename Element>(Element) {
    ForEachRegister<Element>(0, count, [=](int64_t at, int64_t lanes) {
      const Floats sum =
          Load<Element>(a, at, lanes) * a_weight + Load<Element>(b, at, lanes) * b_weight;
      Store<Element>(Element::Narrow(sum), output, at, lanes);
    });
  });
}

void WidenLoop(DType dtype, const void* halves, float* floats, int64_t count) {
  VisitHalf(dtype, [=]<typename Element>(Element) {
    ForEachRegister<Element>(0, count, [=](int64_t at, int64_t lanes) {
      Store<Real<float>>(WithOneNan(Load<Element>(halves, at, lanes)), floats, at, lanes);
    });
  });
}

void NarrowLoop(DType dtype, const float* floats, void* halves, int64_t count) {
  VisitHalf(dtype, [=]<typename Element>(Element) {
    ForEachRegister<Element>(0, count, [=](int64_t at, int64_t lanes) {
      Store<Element>(Element::Narrow(Load<Real<float>>(floats, at, lanes)), halves, at, lanes);
    });
  });
}

// A dot product keeps this many running sums whatever the width of a register.
constexpr int kDotLanes = 16;

template <typename Element>
DotProducts DotOf(const void* a, const void* b, int64_t count) {
  constexpr int kWidth = kLanes<Element>;
  using Doubles = Vector<double, kWidth * sizeof(double)>;
  constexpr int kRegisters = kDotLanes / kWidth;
  Doubles ab[kRegisters] = {};
  Doubles aa[kRegisters] = {};
  Doubles bb[kRegisters] = {};
  ForEachRegister<Element>(0, count, [&](int64_t at, int64_t lanes) {
    const Doubles x = __builtin_convertvector(Load<Element>(a, at, lanes), Doubles);
    const Doubles y = __builtin_convertvector(Load<Element>(b, at, lanes), Doubles);
    const uint64_t r = static_cast<uint64_t>(at) / kWidth % kRegisters;
    ab[r] += x * y;
    aa[r] += x * x;
    bb[r] += y * y;
  });
  DotProducts sums = {0, 0, 0};
  for (int lane = 0; lane < kDotLanes; ++lane) {
    sums.ab += ab[lane / kWidth][lane % kWidth];
    sums.aa += aa[lane / kWidth][lane % kWidth];
    sums.bb += bb[lane / kWidth][lane % kWidth];
  }
  return sums;
}

DotProducts DotLoop(DType dtype, const void* a, const void* b, int64_t count) {
  return VisitFloat(dtype, [=]<typename Element>(Element) { return DotOf<Element>(a, b, count); });
}

template <typename Element>
void BlendOf(double a_weight, void* a, double b_weight, const void* b, int64_t count) {
  using Doubles = Vector<double, kLanes<Element> * sizeof(double)>;
  using Values = Vector<typename Element::Scalar>;
  ForEachRegister<Element>(0, count, [=](int64_t at, int64_t lanes) {
    Doubles sum = __builtin_convertvector(Load<Element>(a, at, lanes), Doubles) * a_weight +
                  __builtin_convertvector(Load<Element>(b, at, lanes), Doubles) * b_weight;
    if constexpr (sizeof(typename Element::Stored) == 2) {
      // Rounds to odd: keeps 15 bits of the fraction, and sets the last if any dropped bit was set.
      // Float32 holds the result exactly, even where bfloat16 is subnormal, so Narrow() does
      // the only rounding.
      using Bits = Vector<uint64_t, sizeof(Doubles)>;
      constexpr uint64_t kDropped = (uint64_t{1} << 37) - 1;
      const Bits bits = __builtin_bit_cast(Bits, sum);
      sum = __builtin_bit_cast(Doubles, (bits | ((bits & kDropped) + kDropped)) & ~kDropped);
    }
    Store<Element>(Element::Narrow(__builtin_convertvector(sum, Values)), a, at, lanes);
  });
}

void BlendLoop(DType dtype, double a_weight, void* a, double b_weight, const void* b,
               int64_t count) {
  VisitFloat(dtype,
             [=]<typename Element>(Element) { BlendOf<Element>(a_weight, a, b_weight, b, count); });
}

constexpr Loops Named(const char* name) {
  return {name, ReduceLoop, WeightedSumLoop, WidenLoop, NarrowLoop, DotLoop, BlendLoop};
}

}  // namespace

#if defined(HVD_LOOPS_AVX512)
constinit const Loops kAvx512Loops = Named("AVX-512");
#elif defined(HVD_LOOPS_AVX2)
constinit const Loops kAvx2Loops = Named("AVX2");
#else
constinit const Loops kBaselineLoops = Named("baseline");
#endif

}  // namespace hvd
