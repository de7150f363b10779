#include "backends/compression/compressor.h"

#include <algorithm>
#include <cmath>

#include "platform/status_macros.h"

namespace hvd {
namespace {

// A tensor that is absent from this many pieces in a row is forgotten.
constexpr int64_t kPiecesPerSweep = 1 << 17;

int64_t BlocksFor(int64_t count) { return (count + kBlockFloats - 1) / kBlockFloats; }

// With `keeps_errors`, sealing a block replaces its partial sums by their rounding errors.
class BlockPayload final : public Payload {
 public:
  BlockPayload(Compression compression, Block* blocks, std::byte* wire, bool keeps_errors)
      : Payload(wire, EncodedBytes(compression)),
        compression_(compression),
        blocks_(blocks),
        keeps_errors_(keeps_errors) {}

  void Seal(Range range) override {
    for (int64_t at = range.begin; at < range.end; ++at) {
      Block& block = blocks_[at];
      Encode(compression_, block, Wire({at, at + 1}).data());
      if (!keeps_errors_) continue;
      const Block sent = Result(at);
      for (int64_t i = 0; i < kBlockFloats; ++i) block[i] -= sent[i];
      // An overflow under loss scaling must not poison later steps.
      if (std::isnan(block[0])) block.fill(0);
    }
  }

  void Merge(Range range, int /*ranks*/, const Contribution& other) override {
    for (int64_t at = range.begin; at < range.end; ++at) {
      const Block theirs = Decode(compression_, other.wire + (at - range.begin) * unit_bytes());
      Block& block = blocks_[at];
      for (int64_t i = 0; i < kBlockFloats; ++i) block[i] += theirs[i];
    }
  }

  Block Result(int64_t at) const { return Decode(compression_, Wire({at, at + 1}).data()); }

 private:
  Compression compression_;
  Block* blocks_;
  bool keeps_errors_;
};

// Calls visit(block, offset, count) for each block of a piece of `size` elements.
void ForEachBlock(int64_t first_block, int64_t size, const auto& visit) {
  for (int64_t offset = 0; offset < size; offset += kBlockFloats) {
    visit(first_block + offset / kBlockFloats, offset, std::min(kBlockFloats, size - offset));
  }
}

}  // namespace

absl::Status Compressor::Sum(Collectives& collectives, float* data, std::span<const Piece> pieces) {
  ForgetStaleTensors(std::ssize(pieces));
  std::vector<std::span<float>> exact;
  std::vector<Lossy> lossy;
  int64_t blocks = 0;
  for (const Piece& piece : pieces) {
    const std::span<float> elements(data, piece.count);
    data += piece.count;
    bytes_ += static_cast<int64_t>(elements.size_bytes());
    if (compression_ == Compression::kNone || piece.tensor_count < kLeastElements) {
      exact.push_back(elements);
    } else {
      lossy.push_back({elements, ResidualOf(piece), blocks});
      blocks += BlocksFor(piece.count);
    }
  }
  if (!exact.empty()) {
    PackExact(exact);
    HVD_RETURN_IF_ERROR(
        collectives.Allreduce(exact_.data(), std::ssize(exact_), DType::kFloat32, ReduceOp::kSum));
    UnpackExact(exact);
  }
  return lossy.empty() ? absl::OkStatus() : SumLossily(collectives, lossy, blocks);
}

absl::Status Compressor::SumScattered(Collectives& collectives, float* data,
                                      std::span<const Piece> pieces,
                                      std::span<const int64_t> offsets, int own_site) {
  ForgetStaleTensors(std::ssize(pieces));
  std::vector<std::span<float>> exact;
  std::vector<Lossy> lossy;
  std::vector<int64_t> exact_offsets = {0}, block_offsets = {0};
  int64_t at = 0, exact_count = 0, blocks = 0;
  auto piece = pieces.begin();
  for (const int64_t end : offsets.subspan(1)) {
    for (; at < end; at += piece++->count) {
      if (piece->tensor_count == 0) continue;
      const std::span<float> elements(data + at, piece->count);
      const auto bytes = static_cast<int64_t>(elements.size_bytes());
      bytes_ += bytes;
      // Among many sites a piece can be so short that a whole block would take more bytes.
      if (compression_ == Compression::kNone || piece->tensor_count < kLeastElements ||
          bytes <= BlocksFor(piece->count) * EncodedBytes(compression_)) {
        exact.push_back(elements);
        exact_count += piece->count;
      } else {
        lossy.push_back({elements, ResidualOf(*piece), blocks});
        blocks += BlocksFor(piece->count);
        bytes_saved_ += bytes - BlocksFor(piece->count) * EncodedBytes(compression_);
      }
    }
    exact_offsets.push_back(exact_count);
    block_offsets.push_back(blocks);
  }
  if (!exact.empty()) {
    PackExact(exact);
    HVD_RETURN_IF_ERROR(
        collectives.ReduceScatter(exact_.data(), exact_offsets, DType::kFloat32, ReduceOp::kSum));
    UnpackExact(exact);
  }
  if (lossy.empty()) return absl::OkStatus();

  PackLossy(lossy, blocks);
  BlockPayload payload(compression_, blocks_.data(), wire_.data(),
                       /*keeps_errors=*/compression_ == Compression::kInt8);
  HVD_RETURN_IF_ERROR(collectives.ReduceScatterPayload(payload, block_offsets));
  for (const Lossy& it : lossy) {
    // This site's own sums never travel, so nothing is rounded off them.
    const bool own =
        it.first_block >= block_offsets[own_site] && it.first_block < block_offsets[own_site + 1];
    if (own && it.residual != nullptr) std::fill_n(it.residual, it.data.size(), 0);
    float* const to = own ? it.data.data() : it.residual;
    if (to == nullptr) continue;
    ForEachBlock(it.first_block, std::ssize(it.data),
                 [&](int64_t block, int64_t offset, int64_t count) {
                   std::copy_n(blocks_[block].begin(), count, to + offset);
                 });
  }
  return absl::OkStatus();
}

float* Compressor::ResidualOf(const Piece& piece) {
  if (compression_ != Compression::kInt8 || piece.tensor.empty()) return nullptr;
  // With the size in the key, a name that is reused for another shape starts afresh.
  const std::string key = std::string(piece.tensor) + '\0' + std::to_string(piece.tensor_count);
  const auto [entry, is_new] = memories_.try_emplace(key);
  Memory& memory = entry->second;
  memory.recent = true;
  if (!is_new && piece.first == 0) memory.residual.resize(piece.tensor_count);
  return memory.residual.empty() ? nullptr : memory.residual.data() + piece.first;
}

void Compressor::ForgetStaleTensors(int64_t pieces) {
  pieces_since_sweep_ += pieces;
  if (pieces_since_sweep_ < kPiecesPerSweep) return;
  pieces_since_sweep_ = 0;
  absl::erase_if(memories_, [](auto& entry) { return !entry.second.recent; });
  for (auto& [name, memory] : memories_) memory.recent = false;
}

void Compressor::PackExact(std::span<const std::span<float>> pieces) {
  exact_.clear();
  for (const std::span<float> piece : pieces)
    exact_.insert(exact_.end(), piece.begin(), piece.end());
}

void Compressor::UnpackExact(std::span<const std::span<float>> pieces) const {
  const float* sums = exact_.data();
  for (const std::span<float> piece : pieces) {
    std::copy_n(sums, piece.size(), piece.begin());
    sums += piece.size();
  }
}

void Compressor::PackLossy(std::span<const Lossy> pieces, int64_t blocks) {
  if (std::ssize(blocks_) < blocks) {
    blocks_.resize(blocks);
    wire_.resize(blocks * EncodedBytes(compression_));
  }
  for (const Lossy& piece : pieces) {
    ForEachBlock(
        piece.first_block, std::ssize(piece.data), [&](int64_t at, int64_t offset, int64_t count) {
          Block& block = blocks_[at];
          std::fill(std::copy_n(&piece.data[offset], count, block.begin()), block.end(), 0);
          if (piece.residual == nullptr) return;
          for (int64_t i = 0; i < count; ++i) block[i] += piece.residual[offset + i];
        });
  }
}

absl::Status Compressor::SumLossily(Collectives& collectives, std::span<const Lossy> pieces,
                                    int64_t blocks) {
  PackLossy(pieces, blocks);
  BlockPayload payload(compression_, blocks_.data(), wire_.data(),
                       /*keeps_errors=*/compression_ == Compression::kInt8);
  HVD_RETURN_IF_ERROR(collectives.AllreducePayload(payload, blocks));
  for (const Lossy& piece : pieces) {
    ForEachBlock(piece.first_block, std::ssize(piece.data),
                 [&](int64_t at, int64_t offset, int64_t count) {
                   std::copy_n(payload.Result(at).begin(), count, &piece.data[offset]);
                   if (piece.residual != nullptr)
                     std::copy_n(blocks_[at].begin(), count, piece.residual + offset);
                 });
    bytes_saved_ += static_cast<int64_t>(piece.data.size_bytes());
  }
  bytes_saved_ -= blocks * payload.unit_bytes();
  return absl::OkStatus();
}

}  // namespace hvd
