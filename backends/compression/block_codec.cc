#include "backends/compression/block_codec.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "window/reduce/kernels.h"

namespace hvd {
namespace {

constexpr int64_t kScaleBytes = sizeof(float);

// Compares the values' bits as integers, so that a NaN counts as the largest.
float LargestMagnitude(const Block& block) {
  int32_t largest = 0;
  for (const float value : block) {
    largest = std::max(largest, std::bit_cast<int32_t>(value) & 0x7fffffff);
  }
  return std::bit_cast<float>(largest);
}

float ScaleFor(Compression compression, float largest) {
  if (!std::isfinite(largest)) return std::numeric_limits<float>::quiet_NaN();
  // Float16's scale is a power of two, so that scaling adds no rounding error.
  const float power = std::bit_cast<float>(std::bit_cast<uint32_t>(largest) & 0x7f800000);
  const float scale = compression == Compression::kInt8 ? largest / 127 : power * 0x1p-14F;
  return std::max(scale, std::numeric_limits<float>::min());  // Its inverse must be finite.
}

}  // namespace

int64_t EncodedBytes(Compression compression) {
  if (compression == Compression::kBfloat16) return 2 * kBlockFloats;
  return kScaleBytes + (compression == Compression::kInt8 ? 1 : 2) * kBlockFloats;
}

void Encode(Compression compression, const Block& block, std::byte* wire) {
  if (compression == Compression::kBfloat16) {
    return Narrow(DType::kBfloat16, block.data(), wire, kBlockFloats);
  }
  const float scale = ScaleFor(compression, LargestMagnitude(block));
  std::memcpy(wire, &scale, kScaleBytes);
  const float inverse = 1 / scale;
  if (compression == Compression::kFloat16) {
    Block scaled;
    for (int64_t i = 0; i < kBlockFloats; ++i) scaled[i] = block[i] * inverse;
    return Narrow(DType::kFloat16, scaled.data(), wire + kScaleBytes, kBlockFloats);
  }
  // Adding kRounder rounds a float to the nearest integer, which ends up in the sum's lowest bits.
  constexpr float kRounder = 0x1.8p23F;
  std::array<uint8_t, kBlockFloats> bytes;
  for (int64_t i = 0; i < kBlockFloats; ++i) {
    bytes[i] = static_cast<uint8_t>(std::bit_cast<uint32_t>(block[i] * inverse + kRounder));
  }
  std::memcpy(wire + kScaleBytes, bytes.data(), bytes.size());
}

Block Decode(Compression compression, const std::byte* wire) {
  Block block;
  if (compression == Compression::kBfloat16) {
    Widen(DType::kBfloat16, wire, block.data(), kBlockFloats);
    return block;
  }
  float scale = 0;
  std::memcpy(&scale, wire, kScaleBytes);
  if (std::isnan(scale)) {
    block.fill(scale);
  } else if (compression == Compression::kFloat16) {
    Widen(DType::kFloat16, wire + kScaleBytes, block.data(), kBlockFloats);
    for (float& value : block) value *= scale;
  } else {
    std::array<int8_t, kBlockFloats> bytes;
    std::memcpy(bytes.data(), wire + kScaleBytes, bytes.size());
    for (int64_t i = 0; i < kBlockFloats; ++i) block[i] = static_cast<float>(bytes[i]) * scale;
  }
  return block;
}

}  // namespace hvd
