#include "daemon/exchange/compressing_collectives.h"

#include <algorithm>

#include "absl/hash/hash.h"
#include "absl/strings/str_cat.h"

namespace hvd {

void CompressingCollectives::Expect(const Batch& batch) {
  tensors_.clear();
  next_ = 0;
  for (const Item& item : batch.items) {
    const Request& request = *item.request;
    const auto count_of = [&](const TensorSpec& tensor) {
      return PaddedCount(tensor.elements(), tensor.dtype, request.signature.on_device);
    };
    // Two models may use one name, and differ only in some of their sizes.
    size_t sizes = 0;
    for (const TensorSpec& tensor : request.signature.tensors) {
      sizes = absl::HashOf(sizes, count_of(tensor));
    }
    const bool named = request.NamesItsTensors();
    for (size_t index = 0; index < request.signature.tensors.size(); ++index) {
      const TensorSpec& tensor = request.signature.tensors[index];
      if (tensor.dtype != DType::kFloat32) continue;
      tensors_.push_back(
          {named ? absl::StrCat(index, " ", sizes, " ", request.name) : "", count_of(tensor)});
    }
  }
}

absl::Status CompressingCollectives::Allreduce(void* data, int64_t count, DType dtype,
                                               ReduceOp op) {
  if (dtype != DType::kFloat32 || op != ReduceOp::kSum) {
    return plain_->Allreduce(data, count, dtype, op);
  }
  std::vector<Compressor::Piece> pieces;
  while (count > 0) {
    if (next_ == tensors_.size()) return absl::InternalError("a chunk is larger than its batch");
    Tensor& tensor = tensors_[next_];
    const int64_t part = std::min(count, tensor.count - tensor.summed);
    pieces.push_back({tensor.name, tensor.count, tensor.summed, part});
    count -= part;
    tensor.summed += part;
    if (tensor.summed == tensor.count) ++next_;
  }
  return compressor_.Sum(*plain_, static_cast<float*>(data), pieces);
}

absl::Status CompressingCollectives::ReduceScatterTensors(void* data,
                                                          std::span<const int64_t> offsets,
                                                          DType dtype, ReduceOp op,
                                                          const ScatteredTensors& tensors) {
  if (dtype != DType::kFloat32 || op != ReduceOp::kSum)
    return ReduceScatter(data, offsets, dtype, op);
  std::vector<Compressor::Piece> pieces;
  for (const TensorRun& run : tensors.runs()) {
    Compressor::Piece& piece = pieces.emplace_back(Compressor::Piece{.count = run.count});
    if (run.tensor < 0) continue;
    piece = {tensors_[run.tensor].name, tensors_[run.tensor].count, run.first, run.count};
  }
  return compressor_.SumScattered(*plain_, static_cast<float*>(data), pieces, offsets,
                                  tensors.own_site);
}

}  // namespace hvd
