// Reductions and broadcasts, in which tensors of one type are laid end to end and cut into chunks.
#ifndef HVD_WINDOW_FUSED_TRANSFERS_H_
#define HVD_WINDOW_FUSED_TRANSFERS_H_

#include <algorithm>

#include "window/transfer.h"

namespace hvd {

// A strand is tensors of one dtype, numbered as if they were laid end to end. Nothing is copied.
class Strand {
 public:
  struct Piece {
    int64_t at = 0;  // The strand's index of the piece's first element.
    int64_t count = 0;
    TensorPart input, output;
    int tensor = -1;  // As in TensorRun. Only shards set it.
  };

  // An input that reads as zeros.
  static TensorPart Zeros();

  explicit Strand(DType dtype) : dtype_(dtype) {}

  void Append(int64_t count, TensorPart input, TensorPart output, int tensor = -1);
  DType dtype() const { return dtype_; }
  int64_t count() const { return count_; }
  // Calls visit(piece) for each tensor's part of the elements from `begin` to `end`. The `at` of
  // those pieces counts from `begin`.
  void ForEach(int64_t begin, int64_t end, auto visit) const {
    if (begin >= end) return;
    const auto* piece = std::ranges::upper_bound(pieces_, begin, {}, &Piece::at) - 1;
    for (; piece != pieces_.end() && piece->at < end; ++piece) {
      const int64_t from = std::max(begin, piece->at);
      const int64_t skipped = from - piece->at;
      visit(Piece{from - begin,
                  std::min(end, piece->at + piece->count) - from,
                  {piece->input.view, piece->input.first + skipped},
                  {piece->output.view, piece->output.first + skipped},
                  piece->tensor});
    }
  }

 private:
  DType dtype_;
  int64_t count_ = 0;
  absl::InlinedVector<Piece, 1> pieces_;
};

// What each stage of a reduction computes.
struct ReductionArithmetic {
  ReduceOp op, exchange_op;         // Within a site, and between sites.
  Scale combine_scale, take_scale;  // For a site's sum, and for the result of an exchange.

  static ReductionArithmetic Of(const Viewpoint& viewpoint, const Signature& signature,
                                DType dtype);
};

std::unique_ptr<Transfer> MakeReduction(const Viewpoint& viewpoint, const Signature& signature,
                                        Strand strand);
std::unique_ptr<Transfer> MakeBroadcast(const Viewpoint& viewpoint, int root, Strand strand);

}  // namespace hvd

#endif  // HVD_WINDOW_FUSED_TRANSFERS_H_
