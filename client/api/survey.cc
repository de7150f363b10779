#include "client/api/survey.h"

#include <cstring>

namespace hvd {
namespace {

// The exponents' bits in 64 bits of numbers. A number is finite unless all of its are set.
uint64_t ExponentBits(DType dtype) {
  switch (dtype) {
    case DType::kFloat16:
      return 0x7C00'7C00'7C00'7C00;
    case DType::kBfloat16:
      return 0x7F80'7F80'7F80'7F80;
    case DType::kFloat32:
    case DType::kComplex64:
      return 0x7F80'0000'7F80'0000;
    case DType::kFloat64:
    case DType::kComplex128:
      return 0x7FF0'0000'0000'0000;
    default:
      return 0;
  }
}

// Calls `visit` with each block of the bytes. The last is filled up with zeros.
template <typename Block>
void ForEachBlock(std::span<const std::byte> bytes, auto visit) {
  const size_t whole = bytes.size() - bytes.size() % sizeof(Block);
  Block block;
  for (size_t at = 0; at < whole; at += sizeof(Block)) {
    std::memcpy(&block, bytes.data() + at, sizeof(Block));
    visit(block);
  }
  if (whole == bytes.size()) return;
  block = Block{};
  std::memcpy(&block, bytes.data() + whole, bytes.size() - whole);
  visit(block);
}

// Every processor that hvd runs on has vectors of this size.
using Pair = uint64_t __attribute__((vector_size(16)));
struct Line {
  Pair a, b, c, d;
};

}  // namespace

bool AreFinite(std::span<const std::byte> bytes, DType dtype) {
  const uint64_t exponents = ExponentBits(dtype);
  if (exponents == 0) return true;
  // Adding one to an exponent carries into the sign only if all its bits are set.
  const uint64_t ones = exponents & ~(exponents << 1);
  const auto carried = [&](Pair pair) { return (pair & exponents) + ones; };
  Pair all{};
  ForEachBlock<Line>(bytes, [&](const Line& it) {
    all |= carried(it.a) | carried(it.b) | carried(it.c) | carried(it.d);
  });
  return ((all[0] | all[1]) & ~exponents) == 0;
}

// Fletcher's sums of 32-bit words, in four lanes.
uint64_t Checksum(std::span<const std::byte> bytes) {
  Pair low{}, high{}, low_sums{}, high_sums{};
  ForEachBlock<Pair>(bytes, [&](Pair pair) {
    low_sums += low += pair & 0xFFFF'FFFF;
    high_sums += high += pair >> 32;
  });
  uint64_t checksum = bytes.size();
  for (const Pair& lanes : {low, high, low_sums, high_sums}) {
    for (const uint64_t lane : {lanes[0], lanes[1]}) {
      checksum = (checksum ^ lane) * 0x9E37'79B9'7F4A'7C15;
      checksum ^= checksum >> 32;
    }
  }
  return checksum;
}

}  // namespace hvd
