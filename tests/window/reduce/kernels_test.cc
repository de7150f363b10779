#include "window/reduce/kernels.h"

#include <catch2/catch.hpp>
#include <cfenv>
#include <cmath>
#include <complex>
#include <limits>
#include <numeric>

#include "tests/backends/numbers.h"
#include "window/reduce/loops.h"

namespace hvd {
namespace {

constexpr std::array kOps = {ReduceOp::kSum, ReduceOp::kMin, ReduceOp::kMax, ReduceOp::kProduct};
constexpr std::array kHalves = {DType::kFloat16, DType::kBfloat16};
constexpr std::array kFloats = {DType::kFloat16, DType::kBfloat16, DType::kFloat32,
                                DType::kFloat64};

// Random bit patterns, which include NaNs, infinities and subnormals, mixed with ordinary numbers.
Bytes Awkward(DType dtype, int64_t count, uint64_t seed) {
  Bytes data = RandomBytes(count * SizeOf(dtype), seed);
  for (int64_t i = 0; IsFloat(dtype) && i < count; i += 2) {
    const std::array<double, 8> special = {0.0, -0.0, INFINITY, -INFINITY, NAN, 65504, 6e-8, 1e-40};
    const auto pick = static_cast<size_t>(data[i * SizeOf(dtype)]) % 32;
    Put(dtype, data, i, pick < special.size() ? special[pick] : std::sin(i + seed) * 3);
  }
  return data;
}

template <typename T>
std::vector<T> Reduced(DType dtype, ReduceOp op, std::vector<T> a, std::vector<T> b,
                       Scale scale = {}) {
  const std::array<const void*, 2> inputs = {a.data(), b.data()};
  const std::array<void*, 2> outputs = {b.data(), a.data()};
  Reduce(dtype, op, inputs, outputs, a.size() * sizeof(T) / SizeOf(dtype), scale);
  REQUIRE(a == b);
  return a;
}

TEST_CASE("every instruction set reduces as the reference does, wherever a tensor is cut") {
  constexpr int64_t kCount = 531;
  for (int type = 0; type <= static_cast<int>(DType::kFloat64); ++type) {
    const auto dtype = static_cast<DType>(type);
    for (const ReduceOp op : kOps) {
      for (const int width : {1, 2, 3, 8}) {
        std::vector<Bytes> original(width);
        for (int i = 0; i < width; ++i) original[i] = Awkward(dtype, kCount, 10 * type + i);
        const double multiplier = width == 2 ? 1 : 1.0 / 3;
        const Bytes expected = ReferenceReduce(dtype, op, original, multiplier);
        for (const Loops* loops : SupportedLoops()) {
          CAPTURE(loops->name, NameOf(dtype), NameOf(op), width);
          std::vector<Bytes> tensors = original;
          int64_t at = 0;
          for (const int64_t end : {0L, 1L, 18L, 82L, kCount}) {
            std::vector<void*> pieces(width);
            for (int i = 0; i < width; ++i) pieces[i] = &tensors[i][at * SizeOf(dtype)];
            loops->reduce(dtype, op, {pieces.data(), pieces.data(), width, width, end - at},
                          multiplier);
            at = end;
          }
          REQUIRE((tensors == std::vector(width, expected)));
        }
      }
    }
  }
}

TEST_CASE("every 16-bit float widens exactly, and floats round to nearest even around it") {
  for (const DType dtype : kHalves) {
    constexpr int64_t kCount = 1 << 16;
    Bytes halves(2 * kCount);
    std::iota(reinterpret_cast<uint16_t*>(halves.data()),
              reinterpret_cast<uint16_t*>(halves.data()) + kCount, 0);
    std::vector<double> values(kCount);
    for (int64_t i = 0; i < kCount; ++i) values[i] = Get(dtype, halves, i);
    std::vector<double> near = {65519.996, 65520, 1e10, std::numeric_limits<float>::max(), 1e-45};
    for (int64_t i = 1; i < kCount; ++i) {
      const auto tie = static_cast<float>((values[i - 1] + values[i]) / 2);
      near.insert(near.end(),
                  {values[i], tie, std::nextafter(tie, 0.F), std::nextafter(tie, 2 * tie)});
    }
    const Bytes near_floats = Encode(DType::kFloat32, near);
    const Bytes widened = Encode(DType::kFloat32, values);
    const Bytes narrowed = Encode(dtype, near);
    for (const Loops* loops : SupportedLoops()) {
      CAPTURE(loops->name, NameOf(dtype));
      Bytes result(widened.size());
      loops->widen(dtype, halves.data(), reinterpret_cast<float*>(result.data()), kCount);
      REQUIRE((result == widened));
      result.resize(narrowed.size());
      loops->narrow(dtype, reinterpret_cast<const float*>(near_floats.data()), result.data(),
                    std::ssize(near));
      REQUIRE((result == narrowed));
    }
  }
}

TEST_CASE("integers truncate toward zero, exactly when only divided") {
  using V = std::vector<int64_t>;
  constexpr int64_t kHuge = (1L << 62) + 1;
  CHECK(Reduced<int64_t>(DType::kInt64, ReduceOp::kSum, {-3, 3}, {0, 0}, {1, 2}) == V{-1, 1});
  CHECK(Reduced<int64_t>(DType::kInt64, ReduceOp::kSum, {48, kHuge}, {1, 48}, {1, 49}) ==
        V{1, (kHuge + 48) / 49});
  CHECK(Reduced<int64_t>(DType::kInt64, ReduceOp::kSum, {-7, kHuge}, {0, 0}, {12.5, 1}) ==
        V{-87, 1L << 61});
  CHECK(Reduced<uint64_t>(DType::kUint64, ReduceOp::kSum, {~0UL}, {0}, {1, 3})[0] == ~0UL / 3);
  CHECK(Reduced<uint8_t>(DType::kUint8, ReduceOp::kSum, {200}, {0}, {2, 1})[0] == 144);
  CHECK(Reduced<int8_t>(DType::kInt8, ReduceOp::kSum, {-128}, {0}, {1, 128})[0] == -1);
}

TEST_CASE("bools are or-ed and and-ed") {
  using V = std::vector<uint8_t>;
  for (const ReduceOp op : kOps) {
    const uint8_t mixed = op == ReduceOp::kSum || op == ReduceOp::kMax;
    CHECK(Reduced(DType::kBool, op, V{0, 0, 1, 1}, V{0, 1, 0, 1}) == V{0, mixed, mixed, 1});
  }
}

TEMPLATE_TEST_CASE("complex numbers add, multiply and scale", "", float, double) {
  using V = std::vector<std::complex<TestType>>;
  const DType dtype = sizeof(TestType) == 4 ? DType::kComplex64 : DType::kComplex128;
  const V a = {{1, 2}, {0, 1}};
  const V b = {{3, -4}, {0, 1}};
  CHECK(Reduced(dtype, ReduceOp::kSum, a, b, {1, 2}) == V{{2, -1}, {0, 1}});
  CHECK(Reduced(dtype, ReduceOp::kProduct, a, b, {2, 1}) == V{{22, 4}, {-2, 0}});
}

TEST_CASE("the caller's floating-point modes change nothing, and are kept") {
  const std::vector<uint32_t> smallest = {1, 0x3f800000};
  const std::vector<uint32_t> tiny = {1, 1};
  std::fenv_t original;
  std::fegetenv(&original);
  std::fesetround(FE_UPWARD);
#ifdef __x86_64__
  __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | 0x8040);
#endif
  const auto sum = Reduced(DType::kFloat32, ReduceOp::kSum, smallest, tiny);
  const volatile float one = 1;
  const volatile float rounded = one + 1e-20F;
  std::fesetenv(&original);
  CHECK(sum == std::vector<uint32_t>{2, 0x3f800000});
  CHECK(rounded > 1);
}

TEST_CASE("merged means neither overflow nor lose small values") {
  for (const DType dtype : kHalves) {
    const double largest = dtype == DType::kFloat16 ? 65504 : 0x1.fep127;
    const double smallest = dtype == DType::kFloat16 ? 0x1p-24 : 0x1p-133;
    Bytes a = Encode(dtype, {largest, smallest, 7, INFINITY});
    const Bytes b = Encode(dtype, {largest, smallest, 14, 1});
    MergeMeans(dtype, a.data(), 4000, b.data(), 3000, a.data(), 4);
    CHECK((a == Encode(dtype, {largest, smallest, 10, INFINITY})));
  }
}

TEST_CASE("weighted sums match the reference on every instruction set") {
  constexpr int64_t kCount = 4099;
  for (const DType dtype : kFloats) {
    const Bytes a = Awkward(dtype, kCount, 1);
    const Bytes b = Awkward(dtype, kCount, 2);
    Bytes blended = a;
    Bytes merged = a;
    for (int64_t i = 0; i < kCount; ++i) {
      const double x = Get(dtype, a, i);
      const double y = Get(dtype, b, i);
      // 1.5 * x often lies halfway between two values, and then the tiny second term must decide.
      Put(dtype, blended, i, 1.5 * x + 1e-12 * y);
      Put(dtype, merged, i, 0.3F * static_cast<float>(x) + 0.7F * static_cast<float>(y));
    }
    for (const Loops* loops : SupportedLoops()) {
      CAPTURE(loops->name, NameOf(dtype));
      Bytes result = a;
      loops->blend(dtype, 1.5, result.data(), 1e-12, b.data(), kCount);
      REQUIRE((result == blended));
      if (!IsHalf(dtype)) continue;
      loops->weighted_sum(dtype, a.data(), 0.3F, b.data(), 0.7F, result.data(), kCount);
      REQUIRE((result == merged));
    }
  }
}

TEST_CASE("dot products are accurate, and the same on every instruction set") {
  for (const DType dtype : kFloats) {
    constexpr int64_t kCount = 1003;
    Bytes a(kCount * SizeOf(dtype));
    Bytes b = a;
    DotProducts expected;
    for (int64_t i = 0; i < kCount; ++i) {
      Put(dtype, a, i, std::sin(i) * 300);
      Put(dtype, b, i, std::sin(i + 1) / 7);
      expected.ab += Get(dtype, a, i) * Get(dtype, b, i);
      expected.aa += Get(dtype, a, i) * Get(dtype, a, i);
      expected.bb += Get(dtype, b, i) * Get(dtype, b, i);
    }
    const DotProducts dot = Dot(dtype, a.data(), b.data(), kCount);
    CHECK(dot.ab == Approx(expected.ab).epsilon(1e-13));
    CHECK(dot.aa == Approx(expected.aa).epsilon(1e-13));
    CHECK(dot.bb == Approx(expected.bb).epsilon(1e-13));
    for (const Loops* loops : SupportedLoops()) {
      const DotProducts other = loops->dot(dtype, a.data(), b.data(), kCount);
      CHECK(std::tie(other.ab, other.aa, other.bb) == std::tie(dot.ab, dot.aa, dot.bb));
    }
  }
}

}  // namespace
}  // namespace hvd
