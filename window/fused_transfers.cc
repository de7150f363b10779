#include "window/fused_transfers.h"

#include <algorithm>

namespace hvd {

void Strand::Append(int64_t count, TensorPart input, TensorPart output) {
  if (count == 0) return;
  pieces_.push_back({count_, count, input, output});
  count_ += count;
}

void Strand::ForEach(int64_t begin, int64_t end, auto visit) const {
  if (begin >= end) return;
  const auto* piece = std::ranges::upper_bound(pieces_, begin, {}, &Piece::at) - 1;
  for (; piece != pieces_.end() && piece->at < end; ++piece) {
    const int64_t from = std::max(begin, piece->at);
    const int64_t skipped = from - piece->at;
    visit(Piece{from - begin,
                std::min(end, piece->at + piece->count) - from,
                {piece->input.view, piece->input.first + skipped},
                {piece->output.view, piece->output.first + skipped}});
  }
}

namespace {

// Up to this size, every member sums everything. That saves a round of waiting, which costs more
// than the extra additions.
constexpr int64_t kSmallReductionBytes = 4 << 10;

int64_t DivideUp(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }

class FusedTransfer : public Transfer {
 protected:
  FusedTransfer(const Viewpoint& viewpoint, Strand strand)
      : viewpoint_(viewpoint),
        strand_(std::move(strand)),
        size_(SizeOf(strand_.dtype())),
        chunk_(viewpoint.shape.chunk_bytes / size_) {
    steps_ = DivideUp(strand_.count(), chunk_);
  }

  int64_t Begin(int64_t step) const { return step * chunk_; }
  int64_t End(int64_t step) const { return std::min(strand_.count(), (step + 1) * chunk_); }

  void CopyIn(int64_t begin, int64_t end, std::byte* to, double prescale, Mover& mover) const {
    strand_.ForEach(begin, end, [&](const Strand::Piece& piece) {
      mover.Add({.dtype = strand_.dtype(),
                 .count = piece.count,
                 .input = piece.input,
                 .prescale = prescale,
                 .result = to + piece.at * size_});
    });
  }
  void CopyOut(int64_t begin, int64_t end, std::byte* from, Scale scale, Mover& mover) const {
    strand_.ForEach(begin, end, [&](const Strand::Piece& piece) {
      if (!piece.output.view) return;
      mover.Add({.dtype = strand_.dtype(),
                 .count = piece.count,
                 .rows = from + piece.at * size_,
                 .row_count = 1,
                 .scale = scale,
                 .output = piece.output});
    });
  }

  const Viewpoint viewpoint_;
  const Strand strand_;
  const int64_t size_;   // Of an element.
  const int64_t chunk_;  // In elements.
};

ReduceOp Elementwise(ReduceOp op) { return op == ReduceOp::kAverage ? ReduceOp::kSum : op; }

Scale WholeScale(const Signature& signature, const Placement& placement) {
  return {signature.postscale, signature.op == ReduceOp::kAverage ? placement.size() : 1};
}

// Each member owns a slice of the chunk. The slot has a row for every other member's copy of that
// slice. Within one site the owner writes the result over those rows, which are already in its
// cache. Between sites the results go to the front of the slot, side by side, for the agent to
// exchange.
class SlicedReduction final : public FusedTransfer {
 public:
  SlicedReduction(const Viewpoint& viewpoint, const Signature& signature, Strand strand)
      : FusedTransfer(viewpoint, std::move(strand)),
        seats_(viewpoint.placement->size_here()),
        seat_(viewpoint.seat),
        exchanged_(viewpoint.shape.exchanged),
        prescale_(signature.prescale),
        op_(Elementwise(signature.op)),
        exchange_op_(op_) {
    combines_ = true;
    const Scale whole = WholeScale(signature, *viewpoint.placement);
    (exchanged_ ? take_scale_ : combine_scale_) = whole;
    if (exchanged_ && signature.op == ReduceOp::kAverage && IsHalf(strand_.dtype())) {
      // 16-bit floats travel as means, which neither overflow nor vanish.
      exchange_op_ = ReduceOp::kAverage;
      combine_scale_ = {.divisor = seats_};
      take_scale_ = {.factor = whole.factor};
    }
  }

  void Put(int64_t step, std::byte* slot, Mover& mover) const override {
    for (int owner = 0; owner < seats_; ++owner) {
      if (owner == seat_) continue;
      const Slice slice = SliceOf(step, slot, owner);
      CopyIn(slice.begin, slice.end, OwnRow(slice, owner), prescale_, mover);
    }
  }

  void Combine(int64_t step, std::byte* slot, Mover& mover) const override {
    const Slice slice = SliceOf(step, slot, seat_);
    std::byte* result = slot + (slice.begin - Begin(step)) * size_;
    strand_.ForEach(slice.begin, slice.end, [&](const Strand::Piece& piece) {
      mover.Add({.dtype = strand_.dtype(),
                 .op = op_,
                 .count = piece.count,
                 .input = piece.input,
                 .prescale = prescale_,
                 .input_position = seat_,
                 .rows = slice.rows + piece.at * size_,
                 .row_bytes = slice.row_bytes,
                 .row_count = seats_ - 1,
                 .scale = combine_scale_,
                 .overwrite_rows = !exchanged_,
                 .result = exchanged_ ? result + piece.at * size_ : nullptr,
                 .output = exchanged_ ? TensorPart{} : piece.output});
    });
  }

  absl::Status Exchange(int64_t step, std::byte* slot, Collectives& collectives) const override {
    return collectives.Allreduce(slot, End(step) - Begin(step), strand_.dtype(), exchange_op_);
  }

  void Take(int64_t step, std::byte* slot, Mover& mover) const override {
    if (exchanged_) return CopyOut(Begin(step), End(step), slot, take_scale_, mover);
    for (int owner = 0; owner < seats_; ++owner) {
      if (owner == seat_) continue;
      const Slice slice = SliceOf(step, slot, owner);
      CopyOut(slice.begin, slice.end, OwnRow(slice, owner), {}, mover);
    }
  }

 private:
  struct Slice {
    int64_t begin, end;
    std::byte* rows;
    int64_t row_bytes;
  };

  Slice SliceOf(int64_t step, std::byte* slot, int owner) const {
    const int64_t line = kCacheLine / size_;
    const int64_t length = DivideUp(End(step) - Begin(step), seats_ * line) * line;
    const int64_t begin = Begin(step) + owner * length;
    const int64_t rows_before = (exchanged_ ? seats_ : 0) + int64_t{owner} * (seats_ - 1);
    return {begin, std::min(End(step), begin + length), slot + rows_before * length * size_,
            length * size_};
  }
  std::byte* OwnRow(const Slice& slice, int owner) const {
    return slice.rows + (seat_ < owner ? seat_ : seat_ - 1) * slice.row_bytes;
  }

  const int seats_, seat_;
  const bool exchanged_;
  const double prescale_;
  const ReduceOp op_;
  ReduceOp exchange_op_;
  Scale combine_scale_, take_scale_;
};

// One step: every member puts all its elements, and reduces everybody's, in the same order.
class SmallReduction final : public FusedTransfer {
 public:
  static int64_t RowBytes(const Strand& strand) {
    return DivideUp(strand.count() * SizeOf(strand.dtype()), kCacheLine) * kCacheLine;
  }

  SmallReduction(const Viewpoint& viewpoint, const Signature& signature, Strand strand)
      : FusedTransfer(viewpoint, std::move(strand)), signature_(signature) {}

  void Put(int64_t /*step*/, std::byte* slot, Mover& mover) const override {
    CopyIn(0, strand_.count(), slot + viewpoint_.seat * RowBytes(strand_), signature_.prescale,
           mover);
  }
  absl::Status Exchange(int64_t /*step*/, std::byte* /*slot*/,
                        Collectives& /*collectives*/) const override {
    return absl::InternalError("a reduction within one site is not exchanged");
  }
  void Take(int64_t /*step*/, std::byte* slot, Mover& mover) const override {
    strand_.ForEach(0, strand_.count(), [&](const Strand::Piece& piece) {
      if (!piece.output.view) return;
      mover.Add({.dtype = strand_.dtype(),
                 .op = Elementwise(signature_.op),
                 .count = piece.count,
                 .rows = slot + piece.at * size_,
                 .row_bytes = RowBytes(strand_),
                 .row_count = viewpoint_.placement->size_here(),
                 .scale = WholeScale(signature_, *viewpoint_.placement),
                 .output = piece.output});
    });
  }

 private:
  const Signature& signature_;
};

class Broadcast final : public FusedTransfer {
 public:
  Broadcast(const Viewpoint& viewpoint, int root, Strand strand)
      : FusedTransfer(viewpoint, std::move(strand)),
        root_seat_(viewpoint.placement->SeatOf(root)),
        root_site_(viewpoint.seat < 0 ? viewpoint.placement->SiteOf(root) : -1) {}

  void Put(int64_t step, std::byte* slot, Mover& mover) const override {
    if (viewpoint_.seat == root_seat_) CopyIn(Begin(step), End(step), slot, 1, mover);
  }
  absl::Status Exchange(int64_t step, std::byte* slot, Collectives& collectives) const override {
    return collectives.Broadcast({slot, slot + (End(step) - Begin(step)) * size_}, root_site_);
  }
  void Take(int64_t step, std::byte* slot, Mover& mover) const override {
    CopyOut(Begin(step), End(step), slot, {}, mover);
  }

 private:
  const int root_seat_, root_site_;
};

}  // namespace

std::unique_ptr<Transfer> MakeReduction(const Viewpoint& viewpoint, const Signature& signature,
                                        Strand strand) {
  const int64_t row_bytes = SmallReduction::RowBytes(strand);
  if (!viewpoint.shape.exchanged && row_bytes <= kSmallReductionBytes &&
      row_bytes * viewpoint.placement->size_here() <= viewpoint.shape.chunk_bytes) {
    return std::make_unique<SmallReduction>(viewpoint, signature, std::move(strand));
  }
  return std::make_unique<SlicedReduction>(viewpoint, signature, std::move(strand));
}

std::unique_ptr<Transfer> MakeBroadcast(const Viewpoint& viewpoint, int root, Strand strand) {
  return std::make_unique<Broadcast>(viewpoint, root, std::move(strand));
}

}  // namespace hvd
