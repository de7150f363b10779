// Float32 sums between hosts that travel in fewer bits. Each host decodes what it receives, adds in
// float32 and encodes again, and in the end all decode the same bytes.
#ifndef HVD_BACKENDS_COMPRESSION_COMPRESSOR_H_
#define HVD_BACKENDS_COMPRESSION_COMPRESSOR_H_

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "backends/backend.h"
#include "backends/compression/block_codec.h"

namespace hvd {

// Each group needs its own Compressor, which remembers tensors by name. For one thread.
class Compressor {
 public:
  // Smaller tensors, such as losses and counts, would save little and are summed exactly.
  static constexpr int64_t kLeastElements = 1024;

  // Consecutive elements of one tensor.
  struct Piece {
    absl::string_view tensor;  // The name. Empty if the tensor won't come again.
    int64_t tensor_count = 0;
    int64_t first = 0;
    int64_t count = 0;
  };

  explicit Compressor(Compression compression) : compression_(compression) {}

  // Sums `data`, which holds the pieces end to end, in place. With 8 bits, what this host rounded
  // off a tensor is added to it the next time: error feedback.
  absl::Status Sum(Collectives& collectives, float* data, std::span<const Piece> pieces);
  // The same, if site i needs only the sums from offsets[i] to offsets[i + 1]. No piece lies across
  // an offset. One that is of no tensor, with a `tensor_count` of 0, is left out.
  absl::Status SumScattered(Collectives& collectives, float* data, std::span<const Piece> pieces,
                            std::span<const int64_t> offsets, int own_site);

  // The uncompressed bytes of all sums so far, and how many of them compression saved.
  int64_t bytes() const { return bytes_; }
  int64_t bytes_saved() const { return bytes_saved_; }

 private:
  struct Memory {
    std::vector<float> residual;  // Empty until the tensor comes for the second time.
    bool recent = true;
  };
  // A piece that is compressed. It starts a block, so that no two tensors share a scale.
  struct Lossy {
    std::span<float> data;
    float* residual = nullptr;
    int64_t first_block = 0;
  };

  float* ResidualOf(const Piece& piece);
  void ForgetStaleTensors(int64_t pieces);
  // These two fill `exact_` and `blocks_`.
  void PackExact(std::span<const std::span<float>> pieces);
  void PackLossy(std::span<const Lossy> pieces, int64_t blocks);
  void UnpackExact(std::span<const std::span<float>> pieces) const;
  absl::Status SumLossily(Collectives& collectives, std::span<const Lossy> pieces, int64_t blocks);

  const Compression compression_;
  absl::flat_hash_map<std::string, Memory> memories_;
  int64_t pieces_since_sweep_ = 0;
  std::vector<float> exact_;
  std::vector<Block> blocks_;
  std::vector<std::byte> wire_;
  int64_t bytes_ = 0;
  int64_t bytes_saved_ = 0;
};

}  // namespace hvd

#endif  // HVD_BACKENDS_COMPRESSION_COMPRESSOR_H_
