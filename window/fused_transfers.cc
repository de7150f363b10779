#include "window/fused_transfers.h"

#include <algorithm>

namespace hvd {

TensorPart Strand::Zeros() {
  static const TensorView kZeros;
  return {&kZeros};
}

void Strand::Append(int64_t count, TensorPart input, TensorPart output, int tensor) {
  if (count == 0) return;
  pieces_.push_back({count_, count, input, output, tensor});
  count_ += count;
}

ReductionArithmetic ReductionArithmetic::Of(const Viewpoint& viewpoint, const Signature& signature,
                                            DType dtype) {
  const bool averages = signature.op == ReduceOp::kAverage;
  const ReduceOp op = averages ? ReduceOp::kSum : signature.op;
  const Scale whole{signature.postscale, averages ? viewpoint.placement->size() : 1};
  if (!viewpoint.shape.exchanged) return {op, op, whole, {}};
  if (!averages || !IsHalf(dtype)) return {op, op, {}, whole};
  // 16-bit floats travel as means, which neither overflow nor vanish.
  return {op,
          ReduceOp::kAverage,
          {.divisor = viewpoint.placement->size_here()},
          {.factor = whole.factor}};
}

namespace {

// Up to this size, every member sums everything. That saves a round of waiting, which costs more
// than the extra additions.
constexpr int64_t kSmallReductionBytes = 4 << 10;
constexpr int64_t kSmallSplitReductionBytes = 256 << 10;

class FusedTransfer : public Transfer {
 protected:
  // One rail's share of a step, in elements of the strand.
  struct Share {
    int64_t begin, end;
  };

  FusedTransfer(const Viewpoint& viewpoint, Strand strand, int64_t step_bytes)
      : viewpoint_(viewpoint),
        strand_(std::move(strand)),
        size_(SizeOf(strand_.dtype())),
        line_(kCacheLine / size_),
        chunk_(step_bytes / size_) {
    steps_ = DivideUp(strand_.count(), chunk_);
    // A step on GPUs has a fixed cost, which a short last step would waste.
    if (viewpoint.shape.on_device && steps_ > 1) chunk_ = Split(strand_.count(), steps_);
  }

  int64_t Begin(int64_t step) const { return step * chunk_; }
  int64_t End(int64_t step) const { return std::min(strand_.count(), (step + 1) * chunk_); }
  // The length of each of so many equal runs, in whole cache lines.
  int64_t Split(int64_t count, int64_t runs) const { return DivideUp(count, runs * line_) * line_; }

  int64_t ShareLength(int64_t step) const {
    const int64_t count = End(step) - Begin(step);
    return Split(count, viewpoint_.shape.RailsFor(count * size_));
  }
  // Empty if the step does not use that rail.
  Share ShareOf(int64_t step, int rail) const {
    const int64_t length = ShareLength(step);
    const int64_t begin = std::min(End(step), Begin(step) + rail * length);
    return {begin, std::min(End(step), begin + length)};
  }
  // Calls visit(begin, end, address) for each rail's part of the elements from `begin` to `end`.
  void ForEachRail(int64_t step, Slot slot, int64_t begin, int64_t end, auto visit) const {
    for (int rail = 0; rail < viewpoint_.shape.rails; ++rail) {
      const Share share = ShareOf(step, rail);
      const int64_t from = std::max(begin, share.begin), to = std::min(end, share.end);
      if (from < to) visit(from, to, slot.rail(rail) + (from - share.begin) * size_);
    }
  }
  void CopyOutOfRails(int64_t step, Slot slot, Scale scale, Mover& mover) const {
    ForEachRail(step, slot, Begin(step), End(step), [&](int64_t begin, int64_t end, std::byte* at) {
      CopyOut(begin, end, at, scale, mover);
    });
  }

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
  const int64_t size_;  // Of an element.
  const int64_t line_;  // The elements of a cache line.
  int64_t chunk_;       // The elements of a step.
};

// Each member owns a slice of the chunk. The slot has a row for every other member's copy of that
// slice. Within one site the owner writes the result over those rows, which are already in its
// cache. Between sites the results go to the rails, side by side, for the agent to exchange. A rail
// lies at the front of a slot, before any rows.
class SlicedReduction final : public FusedTransfer {
 public:
  SlicedReduction(const Viewpoint& viewpoint, const Signature& signature, Strand strand)
      : FusedTransfer(viewpoint, std::move(strand), viewpoint.shape.chunk_bytes),
        seats_(viewpoint.placement->size_here()),
        seat_(viewpoint.seat),
        exchanged_(viewpoint.shape.exchanged),
        prescale_(signature.prescale),
        arithmetic_(ReductionArithmetic::Of(viewpoint, signature, strand_.dtype())) {
    combines_ = true;
  }

  void Put(int64_t step, Slot slot, Mover& mover) const override {
    ForEachOtherSlice(step, slot, [&](const Slice& slice, std::byte* row) {
      CopyIn(slice.begin, slice.end, row, prescale_, mover);
    });
  }

  void Combine(int64_t step, Slot slot, Mover& mover) const override {
    const Slice slice = SliceOf(step, slot, seat_);
    const auto reduce = [&](int64_t begin, int64_t end, std::byte* result) {
      strand_.ForEach(begin, end, [&](const Strand::Piece& piece) {
        mover.Add({.dtype = strand_.dtype(),
                   .op = arithmetic_.op,
                   .count = piece.count,
                   .input = piece.input,
                   .prescale = prescale_,
                   .input_position = seat_,
                   .rows = slice.rows + (begin - slice.begin + piece.at) * size_,
                   .row_bytes = slice.row_bytes,
                   .row_count = seats_ - 1,
                   .scale = arithmetic_.combine_scale,
                   .overwrite_rows = !exchanged_,
                   .result = exchanged_ ? result + piece.at * size_ : nullptr,
                   .output = exchanged_ ? TensorPart{} : piece.output});
      });
    };
    if (exchanged_) return ForEachRail(step, slot, slice.begin, slice.end, reduce);
    reduce(slice.begin, slice.end, nullptr);
  }

  absl::Status Exchange(int64_t step, int rail, std::byte* data,
                        Collectives& collectives) const override {
    const auto [begin, end] = ShareOf(step, rail);
    if (begin == end) return absl::OkStatus();
    return collectives.Allreduce(data, end - begin, strand_.dtype(), arithmetic_.exchange_op);
  }

  void Take(int64_t step, Slot slot, Mover& mover) const override {
    if (exchanged_) return CopyOutOfRails(step, slot, arithmetic_.take_scale, mover);
    ForEachOtherSlice(step, slot, [&](const Slice& slice, std::byte* row) {
      CopyOut(slice.begin, slice.end, row, {}, mover);
    });
  }

 private:
  struct Slice {
    int64_t begin, end;
    std::byte* rows;
    int64_t row_bytes;
  };

  Slice SliceOf(int64_t step, Slot slot, int owner) const {
    const int64_t length = Split(End(step) - Begin(step), seats_);
    const int64_t begin = Begin(step) + owner * length;
    std::byte* rows = nullptr;
    if (viewpoint_.shape.split) {
      rows = slot.part(owner) + (exchanged_ ? ShareLength(step) * size_ : 0);
    } else {
      const int64_t rows_before = (exchanged_ ? seats_ : 0) + int64_t{owner} * (seats_ - 1);
      rows = slot.part(0) + rows_before * length * size_;
    }
    return {begin, std::min(End(step), begin + length), rows, length * size_};
  }
  // Calls visit(slice, this member's row of it). Each member begins with its successor, so that
  // they do not all load the link of one GPU at the same time.
  void ForEachOtherSlice(int64_t step, Slot slot, auto visit) const {
    for (int distance = 1; distance < seats_; ++distance) {
      const int owner = (seat_ + distance) % seats_;
      const Slice slice = SliceOf(step, slot, owner);
      visit(slice, OwnRow(slice, owner));
    }
  }
  std::byte* OwnRow(const Slice& slice, int owner) const {
    return slice.rows + (seat_ < owner ? seat_ : seat_ - 1) * slice.row_bytes;
  }

  const int seats_, seat_;
  const bool exchanged_;
  const double prescale_;
  const ReductionArithmetic arithmetic_;
};

// One step: every member puts all its elements, and reduces everybody's, in the same order.
class SmallReduction final : public FusedTransfer {
 public:
  static int64_t RowBytes(const Strand& strand) {
    return RoundUp(strand.count() * SizeOf(strand.dtype()), kCacheLine);
  }

  SmallReduction(const Viewpoint& viewpoint, const Signature& signature, Strand strand)
      : FusedTransfer(viewpoint, std::move(strand), viewpoint.shape.chunk_bytes),
        signature_(signature) {}

  void Put(int64_t /*step*/, Slot slot, Mover& mover) const override {
    const int parts = viewpoint_.shape.split ? viewpoint_.placement->size_here() : 1;
    for (int part = 0; part < parts; ++part) {
      CopyIn(0, strand_.count(), slot.part(part) + viewpoint_.seat * RowBytes(strand_),
             signature_.prescale, mover);
    }
  }
  absl::Status Exchange(int64_t /*step*/, int /*rail*/, std::byte* /*data*/,
                        Collectives& /*collectives*/) const override {
    return absl::InternalError("a reduction within one site is not exchanged");
  }
  void Take(int64_t /*step*/, Slot slot, Mover& mover) const override {
    std::byte* rows = slot.part(viewpoint_.shape.split ? viewpoint_.seat : 0);
    const auto arithmetic = ReductionArithmetic::Of(viewpoint_, signature_, strand_.dtype());
    strand_.ForEach(0, strand_.count(), [&](const Strand::Piece& piece) {
      if (!piece.output.view) return;
      mover.Add({.dtype = strand_.dtype(),
                 .op = arithmetic.op,
                 .count = piece.count,
                 .rows = rows + piece.at * size_,
                 .row_bytes = RowBytes(strand_),
                 .row_count = viewpoint_.placement->size_here(),
                 .scale = arithmetic.combine_scale,
                 .output = piece.output});
    });
  }

 private:
  const Signature& signature_;
};

class Broadcast final : public FusedTransfer {
 public:
  Broadcast(const Viewpoint& viewpoint, int root, Strand strand)
      : FusedTransfer(viewpoint, std::move(strand),
                      viewpoint.shape.chunk_bytes * viewpoint.shape.rails),
        root_seat_(viewpoint.placement->SeatOf(root)),
        root_site_(viewpoint.seat < 0 ? viewpoint.placement->SiteOf(root) : -1) {}

  void Put(int64_t step, Slot slot, Mover& mover) const override {
    if (viewpoint_.seat != root_seat_) return;
    ForEachRail(step, slot, Begin(step), End(step), [&](int64_t begin, int64_t end, std::byte* at) {
      CopyIn(begin, end, at, 1, mover);
    });
  }
  absl::Status Exchange(int64_t step, int rail, std::byte* data,
                        Collectives& collectives) const override {
    const auto [begin, end] = ShareOf(step, rail);
    if (begin == end) return absl::OkStatus();
    return collectives.Broadcast({data, data + (end - begin) * size_}, root_site_);
  }
  void Take(int64_t step, Slot slot, Mover& mover) const override {
    CopyOutOfRails(step, slot, {}, mover);
  }

 private:
  const int root_seat_, root_site_;
};

}  // namespace

std::unique_ptr<Transfer> MakeReduction(const Viewpoint& viewpoint, const Signature& signature,
                                        Strand strand) {
  const int64_t row_bytes = SmallReduction::RowBytes(strand);
  const int64_t small = viewpoint.shape.split ? kSmallSplitReductionBytes : kSmallReductionBytes;
  if (!viewpoint.shape.exchanged && row_bytes <= small &&
      row_bytes * viewpoint.placement->size_here() <= viewpoint.shape.chunk_bytes) {
    return std::make_unique<SmallReduction>(viewpoint, signature, std::move(strand));
  }
  return std::make_unique<SlicedReduction>(viewpoint, signature, std::move(strand));
}

std::unique_ptr<Transfer> MakeBroadcast(const Viewpoint& viewpoint, int root, Strand strand) {
  return std::make_unique<Broadcast>(viewpoint, root, std::move(strand));
}

}  // namespace hvd
