// Reductions and broadcasts, in which tensors of one type are laid end to end and cut into chunks.
#ifndef HVD_WINDOW_FUSED_TRANSFERS_H_
#define HVD_WINDOW_FUSED_TRANSFERS_H_

#include "window/transfer.h"

namespace hvd {

// Tensors laid end to end.
class Strand {
 public:
  struct Piece {
    int64_t at = 0;  // In the strand.
    int64_t count = 0;
    TensorPart input, output;
  };

  explicit Strand(DType dtype) : dtype_(dtype) {}

  void Append(int64_t count, TensorPart input, TensorPart output);
  DType dtype() const { return dtype_; }
  int64_t count() const { return count_; }
  // Visits the pieces of tensors between two positions. Their `at` then counts from `begin`.
  void ForEach(int64_t begin, int64_t end, auto visit) const;

 private:
  DType dtype_;
  int64_t count_ = 0;
  absl::InlinedVector<Piece, 1> pieces_;
};

std::unique_ptr<Transfer> MakeReduction(const Viewpoint& viewpoint, const Signature& signature,
                                        Strand strand);
std::unique_ptr<Transfer> MakeBroadcast(const Viewpoint& viewpoint, int root, Strand strand);

}  // namespace hvd

#endif  // HVD_WINDOW_FUSED_TRANSFERS_H_
