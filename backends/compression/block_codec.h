// How a block of float32 values travels in fewer bytes.
#ifndef HVD_BACKENDS_COMPRESSION_BLOCK_CODEC_H_
#define HVD_BACKENDS_COMPRESSION_BLOCK_CODEC_H_

#include <array>
#include <cstddef>
#include <cstdint>

namespace hvd {

// Float16 and int8 values follow a float32 scale that fits the block's largest value, so they can't
// overflow. If that value is infinite or NaN, the whole block becomes NaN.
enum class Compression : uint8_t { kNone, kFloat16, kBfloat16, kInt8 };

inline constexpr int64_t kBlockFloats = 256;
using Block = std::array<float, kBlockFloats>;

// These functions do not accept kNone. `wire` is aligned for floats.
int64_t EncodedBytes(Compression compression);
void Encode(Compression compression, const Block& block, std::byte* wire);
Block Decode(Compression compression, const std::byte* wire);

}  // namespace hvd

#endif  // HVD_BACKENDS_COMPRESSION_BLOCK_CODEC_H_
