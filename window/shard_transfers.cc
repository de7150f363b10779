#include "window/shard_transfers.h"

#include <algorithm>

#include "window/fused_transfers.h"

namespace hvd {
namespace {

// One member's part of the result: its elements of all the tensors, end to end.
struct Shard {
  explicit Shard(DType dtype) : strand(dtype) {}

  Strand strand;
  // In elements. Each round carries `per_round`, and also a share of `spare`: see CutIntoRounds().
  int64_t per_round = 0, spare = 0, spare_before = 0;
};

// The shards are cut into rounds, and each round has a run of every shard. So all members sum, and
// all links between sites are busy, throughout. In each step each rail carries one round.
class ShardedTransfer : public Transfer {
 protected:
  // Elements of a shard's strand.
  struct Run {
    int64_t begin, end;
    int64_t count() const { return end - begin; }
  };

  ShardedTransfer(const Viewpoint& viewpoint, std::span<const Task> tasks, DType dtype)
      : viewpoint_(viewpoint),
        placement_(*viewpoint.placement),
        signature_(tasks.front().item->request->signature),
        dtype_(dtype),
        size_(SizeOf(dtype)),
        unit_(PaddedCount(1, dtype, viewpoint.shape.on_device)),
        seats_(placement_.size_here()),
        seat_(viewpoint.seat),
        arithmetic_(ReductionArithmetic::Of(viewpoint, signature_, dtype)),
        shard_of_(placement_.size()) {
    shards_.reserve(placement_.size());
    for (const std::vector<int>& members : placement_.sites) {
      for (const int member : members) {
        shard_of_[member] = shards_.size();
        shards_.emplace_back(dtype);
      }
    }
    int number = 0;
    for (const Task& task : tasks) Deal(task, number);
    for (const Shard& shard : shards_) total_ += shard.strand.count();
  }

  // Returns the most elements that one round has. That is at most `room`, or else as few as whole
  // units allow. Equal shards get equal runs if there is room for that, which suits NCCL. Otherwise
  // what the division leaves over of all shards is laid end to end, and shared among the rounds.
  int64_t CutIntoRounds(int64_t rounds, int64_t room) {
    int64_t longest = 0;
    for (Shard& shard : shards_) {
      shard.per_round = DivideUp(shard.strand.count(), rounds * unit_) * unit_;
      longest += shard.per_round;
    }
    if (longest <= room) return longest;
    int64_t spare = longest = 0;
    for (Shard& shard : shards_) {
      shard.per_round = shard.strand.count() / (rounds * unit_) * unit_;
      shard.spare = shard.strand.count() - rounds * shard.per_round;
      shard.spare_before = spare;
      spare += shard.spare;
      longest += shard.per_round;
    }
    spare_per_round_ = DivideUp(spare, rounds * unit_) * unit_;
    return longest + spare_per_round_;
  }

  Run RunOf(const Shard& shard, int64_t round) const {
    const auto start = [&](int64_t of) {
      return std::min(shard.strand.count(), of * shard.per_round) +
             std::clamp<int64_t>(of * spare_per_round_ - shard.spare_before, 0, shard.spare);
    };
    return {start(round), start(round + 1)};
  }

  // `piece.at` counts from `row` and from `rows`.
  Move CopyIn(const Strand::Piece& piece, std::byte* row) const {
    return {.dtype = dtype_,
            .count = piece.count,
            .input = piece.input,
            .prescale = signature_.prescale,
            .result = row + piece.at * size_};
  }
  Move SumOfSeats(const Strand::Piece& piece, std::byte* rows, int64_t row_bytes) const {
    return {.dtype = dtype_,
            .op = arithmetic_.op,
            .count = piece.count,
            .input = piece.input,
            .prescale = signature_.prescale,
            .input_position = seat_,
            .rows = rows + piece.at * size_,
            .row_bytes = row_bytes,
            .row_count = seats_ - 1,
            .scale = arithmetic_.combine_scale};
  }
  // Where each site's runs of a round begin and end, in elements.
  std::vector<int64_t> OffsetsOfSites(int64_t round) const {
    std::vector<int64_t> offsets = {0};
    const Shard* shard = shards_.data();
    for (const std::vector<int>& members : placement_.sites) {
      int64_t offset = offsets.back();
      for (size_t seat = 0; seat < members.size(); ++seat) offset += RunOf(*shard++, round).count();
      offsets.push_back(offset);
    }
    return offsets;
  }
  const Shard& own_shard() const { return shards_[shard_of_[placement_.here()[seat_]]]; }
  // Which of the rows that `owner` sums is this member's.
  int OwnRowAt(int owner) const { return seat_ < owner ? seat_ : seat_ - 1; }

  const Viewpoint viewpoint_;
  const Placement& placement_;
  const Signature& signature_;
  const DType dtype_;
  const int64_t size_;  // Of an element.
  const int64_t unit_;  // Runs have whole multiples of so many elements.
  const int seats_, seat_;
  const ReductionArithmetic arithmetic_;
  absl::InlinedVector<Shard, 2> shards_;  // Site by site.
  int64_t total_ = 0;

 private:
  Run ElementsOf(const TensorSpec& tensor, int member) const {
    if (signature_.kind == Kind::kReduce) {
      return {0, placement_.ranks[member] == signature_.root ? tensor.elements() : 0};
    }
    if (tensor.shape[0] == 0) return {0, 0};
    const auto [first_row, rows] = ShardRows(tensor.shape[0], placement_.size(), member);
    const int64_t row = tensor.elements() / tensor.shape[0];
    return {first_row * row, (first_row + rows) * row};
  }

  // `number` counts the batch's tensors of this dtype.
  void Deal(const Task& task, int& number) {
    const Signature& signature = task.item->request->signature;
    const bool has_shares = TraitsOf(signature.kind).has_shares;
    const int* next_share = signature.values.data();
    int owner = 0;
    int64_t left = 0;  // Of the owner's present share.
    for (size_t index = 0; index < signature.tensors.size(); ++index) {
      const TensorSpec& tensor = signature.tensors[index];
      const Operand* operand = task.operands.empty() ? nullptr : &task.operands[index];
      const bool is_moved = tensor.dtype == dtype_;
      for (int member = 0; !has_shares && is_moved && member < placement_.size(); ++member) {
        Append(member, ElementsOf(tensor, member), operand, number);
      }
      for (int64_t at = 0, end = has_shares ? tensor.elements() : 0; at < end;) {
        if (left == 0) {
          owner = *next_share++;
          left = *next_share++;
        }
        const int64_t count = std::min(left, end - at);
        if (is_moved) Append(owner, {at, at + count}, operand, number);
        at += count;
        left -= count;
      }
      number += is_moved;
    }
  }

  void Append(int member, Run run, const Operand* operand, int number) {
    if (run.count() == 0) return;
    const bool own = seat_ >= 0 && member == placement_.here()[seat_];
    TensorPart output;
    if (operand && (signature_.Reduces() ? own : !own || operand->input != operand->output)) {
      output = {&operand->output, TraitsOf(signature_.kind).keeps_shape ? run.begin : 0};
    }
    Strand& strand = shards_[shard_of_[member]].strand;
    // A GPU copies quickly only between places that are aligned alike.
    strand.Append(run.begin % unit_, Strand::Zeros(), {});
    strand.Append(run.count(), {operand ? &operand->input : Strand::Zeros().view, run.begin},
                  output, number);
    strand.Append(RoundUp(strand.count(), unit_) - strand.count(), Strand::Zeros(), {});
  }

  absl::InlinedVector<size_t, 2> shard_of_;  // By member.
  int64_t spare_per_round_ = 0;
};

// The slot has a row for every other member's copy of each owner's run. The owner sums those
// straight into its output. That is the Take stage, since nobody waits for the sums.
class ShardsWithinSite final : public ShardedTransfer {
 public:
  ShardsWithinSite(const Viewpoint& viewpoint, std::span<const Task> tasks, DType dtype)
      : ShardedTransfer(viewpoint, tasks, dtype) {
    int64_t load = total_;
    if (viewpoint.shape.split) {
      // The rows for one owner must fit into its own part.
      for (const Shard& shard : shards_) load = std::max(load, shard.strand.count() * seats_);
    }
    const int64_t chunk = viewpoint.shape.chunk_bytes / size_;
    steps_ = DivideUp(load, chunk);
    // A slot has a spare cache line for each row, so every run can be rounded up.
    if (steps_ > 0) CutIntoRounds(steps_, /*room=*/INT64_MAX);
  }

  void Put(int64_t step, Slot slot, Mover& mover) const override {
    // Each member begins with its successor, so that they do not all load the link of one GPU.
    for (int distance = 1; distance < seats_; ++distance) {
      const int owner = (seat_ + distance) % seats_;
      const Run run = RunOf(shards_[owner], step);
      std::byte* row = RowsOf(owner, slot) + OwnRowAt(owner) * RowBytes(owner);
      shards_[owner].strand.ForEach(run.begin, run.end, [&](const Strand::Piece& piece) {
        if (piece.tensor >= 0) mover.Add(CopyIn(piece, row));
      });
    }
  }
  absl::Status Exchange(int64_t /*step*/, int /*rail*/, std::byte* /*data*/,
                        Collectives& /*collectives*/) const override {
    return absl::InternalError("a reduction within one site is not exchanged");
  }
  void Take(int64_t step, Slot slot, Mover& mover) const override {
    const Run run = RunOf(shards_[seat_], step);
    std::byte* rows = RowsOf(seat_, slot);
    shards_[seat_].strand.ForEach(run.begin, run.end, [&](const Strand::Piece& piece) {
      if (!piece.output.view) return;
      Move move = SumOfSeats(piece, rows, RowBytes(seat_));
      move.output = piece.output;
      mover.Add(move);
    });
  }

 private:
  int64_t RowBytes(int owner) const {
    return RoundUp(shards_[owner].per_round * size_, kCacheLine);
  }
  std::byte* RowsOf(int owner, Slot slot) const {
    if (viewpoint_.shape.split) return slot.part(owner);
    std::byte* rows = slot.part(0);
    for (int earlier = 0; earlier < owner; ++earlier) rows += (seats_ - 1) * RowBytes(earlier);
    return rows;
  }
};

// As in an allreduce, each member sums one slice of the step into the rails, and the slot has rows
// for that. A round lies in its rail site by site. Each site then gets only the sums of its own
// runs, from which its members take theirs.
class ShardsBetweenSites final : public ShardedTransfer {
 public:
  ShardsBetweenSites(const Viewpoint& viewpoint, std::span<const Task> tasks, DType dtype)
      : ShardedTransfer(viewpoint, tasks, dtype) {
    const WindowShape& shape = viewpoint.shape;
    const int64_t chunk = shape.chunk_bytes / size_, line = kCacheLine / size_;
    combines_ = true;
    steps_ = DivideUp(total_, chunk);
    if (steps_ == 0) return;
    rails_ = steps_ > 1 ? shape.rails : shape.RailsFor(total_ * size_);
    round_length_ = RoundUp(CutIntoRounds(steps_ * rails_, chunk / shape.rails), line);
    slice_length_ = DivideUp(rails_ * round_length_, seats_ * line) * line;
  }

  void Put(int64_t step, Slot slot, Mover& mover) const override {
    for (int distance = 1; distance < seats_; ++distance) {
      const int owner = (seat_ + distance) % seats_;
      std::byte* row = RowsOf(owner, slot) + OwnRowAt(owner) * slice_length_ * size_;
      ForEachInSlice(step, slot, owner, [&](const Strand::Piece& piece, std::byte* /*in_rail*/) {
        mover.Add(CopyIn(piece, row));
      });
    }
  }

  void Combine(int64_t step, Slot slot, Mover& mover) const override {
    std::byte* rows = RowsOf(seat_, slot);
    ForEachInSlice(step, slot, seat_, [&](const Strand::Piece& piece, std::byte* in_rail) {
      Move move = SumOfSeats(piece, rows, slice_length_ * size_);
      move.result = in_rail;
      mover.Add(move);
    });
  }

  absl::Status Exchange(int64_t step, int rail, std::byte* data,
                        Collectives& collectives) const override {
    if (rail >= rails_) return absl::OkStatus();
    const int64_t round = step * rails_ + rail;
    const std::vector<int64_t> offsets = OffsetsOfSites(round);
    if (offsets.back() == 0) return absl::OkStatus();
    return collectives.ReduceScatterTensors(data, offsets, dtype_, arithmetic_.exchange_op,
                                            {placement_.site, [&] { return TensorsIn(round); }});
  }

  void Take(int64_t step, Slot slot, Mover& mover) const override {
    const Shard& own = own_shard();
    for (int rail = 0; rail < rails_; ++rail) {
      const int64_t round = step * rails_ + rail;
      std::byte* sums = slot.rail(rail);
      for (const Shard* earlier = shards_.data(); earlier != &own; ++earlier) {
        sums += RunOf(*earlier, round).count() * size_;
      }
      const Run run = RunOf(own, round);
      own.strand.ForEach(run.begin, run.end, [&](const Strand::Piece& piece) {
        if (!piece.output.view) return;
        mover.Add({.dtype = dtype_,
                   .count = piece.count,
                   .rows = sums + piece.at * size_,
                   .row_count = 1,
                   .scale = arithmetic_.take_scale,
                   .output = piece.output});
      });
    }
  }

 private:
  // A rail lies at the front of a slot, before any rows.
  std::byte* RowsOf(int owner, Slot slot) const {
    if (viewpoint_.shape.split) return slot.part(owner) + round_length_ * size_;
    return slot.part(0) + (seats_ + int64_t{owner} * (seats_ - 1)) * slice_length_ * size_;
  }

  // Calls visit(piece, its place in a rail) for the slice that `owner` sums. `piece.at` counts from
  // the start of that slice.
  void ForEachInSlice(int64_t step, Slot slot, int owner, auto visit) const {
    for (int rail = 0; rail < rails_; ++rail) {
      // In elements from the start of this rail, as `offset` is.
      const int64_t begin = owner * slice_length_ - rail * round_length_;
      const int64_t end = begin + slice_length_;
      if (begin >= round_length_) continue;
      int64_t offset = 0;
      for (const Shard& shard : shards_) {
        if (offset >= end) break;
        const Run run = RunOf(shard, step * rails_ + rail);
        const int64_t from = std::max(begin, offset), to = std::min(end, offset + run.count());
        const int64_t shift = run.begin - offset;
        shard.strand.ForEach(from + shift, to + shift, [&](Strand::Piece piece) {
          std::byte* in_rail = slot.rail(rail) + (from + piece.at) * size_;
          piece.at += from - begin;
          visit(piece, in_rail);
        });
        offset += run.count();
      }
    }
  }

  std::vector<TensorRun> TensorsIn(int64_t round) const {
    std::vector<TensorRun> runs;
    for (const Shard& shard : shards_) {
      const Run run = RunOf(shard, round);
      shard.strand.ForEach(run.begin, run.end, [&](const Strand::Piece& piece) {
        runs.push_back({piece.tensor, piece.input.first, piece.count});
      });
    }
    return runs;
  }

  int rails_ = 1;  // Those in use.
  int64_t round_length_ = 0, slice_length_ = 0;
};

// The reverse of a reduction: each member puts its run of a round into the rail, and takes the
// others' runs from there.
class GatheredShards final : public ShardedTransfer {
 public:
  GatheredShards(const Viewpoint& viewpoint, std::span<const Task> tasks, DType dtype)
      : ShardedTransfer(viewpoint, tasks, dtype) {
    const WindowShape& shape = viewpoint.shape;
    const int64_t chunk = shape.chunk_bytes / size_;
    steps_ = DivideUp(total_, chunk * shape.rails);
    if (steps_ == 0) return;
    rails_ = total_ > chunk ? shape.rails : shape.RailsFor(total_ * size_);
    CutIntoRounds(steps_ * rails_, chunk);
  }

  void Put(int64_t step, Slot slot, Mover& mover) const override {
    ForEachPiece(step, slot, /*own=*/true, [&](const Strand::Piece& piece, std::byte* place) {
      mover.Add({.dtype = dtype_,
                 .count = piece.count,
                 .input = piece.input,
                 .result = place,
                 .output = piece.output});
    });
  }

  absl::Status Exchange(int64_t step, int rail, std::byte* data,
                        Collectives& collectives) const override {
    if (rail >= rails_) return absl::OkStatus();
    std::vector<int64_t> offsets = OffsetsOfSites(step * rails_ + rail);
    for (int64_t& offset : offsets) offset *= size_;
    return offsets.back() == 0 ? absl::OkStatus() : collectives.Allgather(data, offsets);
  }

  void Take(int64_t step, Slot slot, Mover& mover) const override {
    ForEachPiece(step, slot, /*own=*/false, [&](const Strand::Piece& piece, std::byte* place) {
      if (!piece.output.view) return;
      mover.Add({.dtype = dtype_,
                 .count = piece.count,
                 .rows = place,
                 .row_count = 1,
                 .output = piece.output});
    });
  }

 private:
  // Calls visit(piece, its place in a rail) for this member's shard, or else for all the others.
  void ForEachPiece(int64_t step, Slot slot, bool own, auto visit) const {
    for (int rail = 0; rail < rails_; ++rail) {
      std::byte* place = slot.rail(rail);
      for (const Shard& shard : shards_) {
        const Run run = RunOf(shard, step * rails_ + rail);
        if ((&shard == &own_shard()) == own) {
          shard.strand.ForEach(run.begin, run.end, [&](const Strand::Piece& piece) {
            if (piece.tensor >= 0) visit(piece, place + piece.at * size_);
          });
        }
        place += run.count() * size_;
      }
    }
  }

  int rails_ = 1;  // Those in use.
};

}  // namespace

std::unique_ptr<Transfer> MakeShardedTransfer(const Viewpoint& viewpoint,
                                              std::span<const Task> tasks, DType dtype) {
  if (!tasks.front().item->request->signature.Reduces()) {
    return std::make_unique<GatheredShards>(viewpoint, tasks, dtype);
  }
  if (viewpoint.shape.exchanged) {
    return std::make_unique<ShardsBetweenSites>(viewpoint, tasks, dtype);
  }
  return std::make_unique<ShardsWithinSite>(viewpoint, tasks, dtype);
}

}  // namespace hvd
