// How each element type is loaded into, and stored from, the widest register that the compiler's
// flags allow. For loops.cc alone.
//
// Everything here has internal linkage and calls nothing from the standard library. Otherwise the
// linker could keep the AVX-512 copy of an inline function for use on every processor.
#ifndef HVD_WINDOW_REDUCE_VECTORS_H_
#define HVD_WINDOW_REDUCE_VECTORS_H_

#include <cstdint>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace hvd {
namespace {  // NOLINT(google-build-namespaces, cert-dcl59-cpp)

#if defined(__AVX512F__)
constexpr int kRegisterBytes = 64;
#elif defined(__AVX2__)
constexpr int kRegisterBytes = 32;
#else
constexpr int kRegisterBytes = 16;
#endif

// GCC drops the attribute from some uses of a bare alias template.
template <typename T, int kBytes>
struct VectorOf {
  using Type [[gnu::vector_size(kBytes)]] = T;
};
template <typename T, int kBytes = kRegisterBytes>
using Vector = typename VectorOf<T, kBytes>::Type;

using Floats = Vector<float>;
using Words = Vector<uint32_t>;
using HalfWords = Vector<uint16_t, kRegisterBytes / 2>;

template <typename To, typename From>
To BitCast(From from) {
  return __builtin_bit_cast(To, from);
}

// Which NaN an operation yields depends on the processor and on the order of its operands.
template <typename V>
V WithOneNan(V values) {
  return values == values ? values : V{} + __builtin_nanf("");  // NOLINT(misc-redundant-expression)
}

// An element type has `Stored` scalars in memory and `Scalar`s in a register. Widen() and Narrow()
// convert one register's worth.
template <typename T>
struct Integer {
  using Stored = T;
  using Scalar = T;
  using Packed = Vector<T>;
  static constexpr bool kIsFloat = false;
  static Packed Widen(Packed packed) { return packed; }
  static Packed Narrow(Packed values) { return values; }
};

template <typename T>
struct Real {
  using Stored = T;
  using Scalar = T;
  using Packed = Vector<T>;
  static constexpr bool kIsFloat = true;
  static Packed Widen(Packed packed) { return packed; }
  static Packed Narrow(Packed values) { return WithOneNan(values); }
};

struct Half {
  using Stored = uint16_t;
  using Scalar = float;
  using Packed = HalfWords;
  static constexpr bool kIsFloat = true;
};

struct Bfloat16 : Half {
  static Floats Widen(Packed packed) {
    return BitCast<Floats>(__builtin_convertvector(packed, Words) << 16);
  }
  static Packed Narrow(Floats values) {
    const auto bits = BitCast<Words>(WithOneNan(values));
    return __builtin_convertvector((bits + 0x7fff + ((bits >> 16) & 1)) >> 16, Packed);
  }
};

struct Float16 : Half {
#if defined(__AVX512F__)
  static constexpr __mmask16 kAll = 0xffff;  // The unmasked forms draw false warnings from GCC 12.
  static Floats Widen(Packed packed) {
    return _mm512_maskz_cvtph_ps(kAll, BitCast<__m256i>(packed));
  }
  static Packed Narrow(Floats values) {
    const __m256i halves =
        _mm512_maskz_cvtps_ph(kAll, WithOneNan(values), _MM_FROUND_TO_NEAREST_INT);
    return BitCast<Packed>(halves);
  }
#elif defined(__AVX2__)
  static Floats Widen(Packed packed) { return _mm256_cvtph_ps(BitCast<__m128i>(packed)); }
  static Packed Narrow(Floats values) {
    const __m128i halves = _mm256_cvtps_ph(WithOneNan(values), _MM_FROUND_TO_NEAREST_INT);
    return BitCast<Packed>(halves);
  }
#elif defined(__aarch64__)
  static Floats Widen(Packed packed) { return vcvt_f32_f16(BitCast<float16x4_t>(packed)); }
  static Packed Narrow(Floats values) { return BitCast<Packed>(vcvt_f16_f32(WithOneNan(values))); }
#else
  static constexpr uint32_t kBiasGap = (127 - 15) << 23;

  static Floats Widen(Packed packed) {
    const Words bits = __builtin_convertvector(packed, Words);
    const Words magnitude = (bits & 0x7fff) << 13;
    // Multiplying moves the exponent and normalises subnormals at once.
    const auto finite = BitCast<Words>(BitCast<Floats>(magnitude) * 0x1p112F);
    const Words widened = (bits & 0x7c00) == 0x7c00 ? magnitude | 0x7f800000 : finite;
    return BitCast<Floats>(widened | (bits & 0x8000) << 16);
  }
  static Packed Narrow(Floats values) {
    const auto bits = BitCast<Words>(WithOneNan(values));
    const Words magnitude = bits & 0x7fffffff;
    const auto size = BitCast<Floats>(magnitude);
    // The last bit of 0.5 is worth the smallest subnormal, so the addition does the rounding.
    const Words subnormal = BitCast<Words>(size + 0.5F) - BitCast<uint32_t>(0.5F);
    const Words normal = (magnitude - kBiasGap + 0xfff + ((magnitude >> 13) & 1)) >> 13;
    const Words beyond = magnitude > 0x7f800000 ? Words{} + 0x7e00 : Words{} + 0x7c00;
    const Words narrowed = size < 0x1p-14F ? subnormal : size < 0x1p16F ? normal : beyond;
    return __builtin_convertvector(narrowed | ((bits >> 16) & 0x8000), Packed);
  }
#endif
};

template <typename Element>
constexpr int64_t kLanes = kRegisterBytes / sizeof(typename Element::Scalar);

// `lanes` elements from index `at` on. The rest of the register is zero.
template <typename Element>
[[gnu::always_inline]] inline auto Load(const void* data, int64_t at, int64_t lanes) {
  using Stored = typename Element::Stored;
  typename Element::Packed packed{};
  __builtin_memcpy(&packed, static_cast<const Stored*>(data) + at, lanes * sizeof(Stored));
  return Element::Widen(packed);
}

template <typename Element>
[[gnu::always_inline]] inline void Store(typename Element::Packed packed, void* data, int64_t at,
                                         int64_t lanes) {
  using Stored = typename Element::Stored;
  __builtin_memcpy(static_cast<Stored*>(data) + at, &packed, lanes * sizeof(Stored));
}

}  // namespace
}  // namespace hvd

#endif  // HVD_WINDOW_REDUCE_VECTORS_H_
