#include "window/block_transfers.h"

#include <algorithm>

#include "proto/splits.h"

namespace hvd {
namespace {

using Offsets = absl::InlinedVector<int64_t, 16>;

// Every block is cut into the same number of pieces, and in each step each rail carries one piece
// of every block. Those lie end to end in the rail's slot, where some neighbouring blocks form a
// region: what travels to or from one site.
class BlockTransfer : public Transfer {
 public:
  void Put(int64_t step, Slot slot, Mover& mover) const override {
    ForEachPiece(step, slot, &Block::input_at, [&](int64_t first, int64_t count, std::byte* place) {
      mover.Add(
          {.dtype = dtype_, .count = count, .input = {&operand_->input, first}, .result = place});
    });
    // Not in Take: where the output overlaps the input, that stage overwrites these elements.
    const int64_t done = std::min(kept_.count, step * shape_.rails * kept_.per_piece);
    const int64_t count = std::min(kept_.count - done, shape_.rails * kept_.per_piece);
    if (count == 0) return;
    mover.Add({.dtype = dtype_,
               .count = count,
               .input = {&operand_->input, kept_.input_at + done},
               .output = {&operand_->output, kept_.output_at + done}});
  }

  absl::Status Exchange(int64_t step, int rail, std::byte* data,
                        Collectives& collectives) const override {
    const int64_t piece = step * shape_.rails + rail;
    if (piece >= pieces_) return absl::OkStatus();
    Offsets offsets = {0};
    size_t index = 0;
    for (const size_t end : region_ends_) {
      int64_t offset = offsets.back();
      for (; index < end; ++index) offset += BytesInSlot(blocks_[index].CountIn(piece));
      offsets.push_back(offset);
    }
    return ExchangeRegions(data, offsets, collectives);
  }

  void Take(int64_t step, Slot slot, Mover& mover) const override {
    ForEachPiece(step, slot, &Block::output_at, [&](int64_t first, int64_t count, std::byte* at) {
      mover.Add({.dtype = dtype_,
                 .count = count,
                 .rows = at,
                 .row_count = 1,
                 .output = {&operand_->output, first}});
    });
  }

 protected:
  static constexpr int64_t kNotHere = -1;

  BlockTransfer(const Viewpoint& viewpoint, const Task& task, int tensor)
      : placement_(*viewpoint.placement),
        member_(viewpoint.seat < 0 ? -1 : placement_.here()[viewpoint.seat]),
        row_elements_(task.item->request->signature.tensors[tensor].elements()),
        dtype_(task.item->request->signature.tensors[tensor].dtype),
        shape_(viewpoint.shape),
        operand_(task.operands.empty() ? nullptr : &task.operands[tensor]) {}

  // Region i has the bytes of `data` from offsets[i] to offsets[i + 1].
  virtual absl::Status ExchangeRegions(std::byte* data, std::span<const int64_t> offsets,
                                       Collectives& collectives) const = 0;

  // `rows` is the most that passes through the window of any site, or that any member keeps.
  void CutIntoSteps(int64_t rows) {
    const int64_t elements = rows * row_elements_;
    steps_ = DivideUp(elements, shape_.chunk_bytes / SizeOf(dtype_) * shape_.rails);
    pieces_ = steps_ > 1 ? steps_ * shape_.rails : shape_.RailsFor(elements * SizeOf(dtype_));
  }

  // These two take the rows at which the block starts in this member's tensors.
  void AddBlock(int64_t rows, int64_t input_row, int64_t output_row) {
    if (rows > 0 && row_elements_ > 0) blocks_.push_back(BlockOf(rows, input_row, output_row));
  }
  void KeepBlock(int64_t rows, int64_t input_row, int64_t output_row) {
    if (rows > 0 && row_elements_ > 0) kept_ = BlockOf(rows, input_row, output_row);
  }
  void EndRegion() { region_ends_.push_back(blocks_.size()); }

  // Where each member's block starts, if they have rows_of(member) rows and lie end to end.
  Offsets FirstRows(auto rows_of) const {
    Offsets first(placement_.size() + 1);
    for (int at = 0; at < placement_.size(); ++at) first[at + 1] = first[at] + rows_of(at);
    return first;
  }

  const Placement& placement_;
  const int member_;  // -1 for the agent.

 private:
  struct Block {
    int64_t count = 0, per_piece = 0;
    int64_t input_at = kNotHere, output_at = kNotHere;  // Negative unless it is in that tensor.

    int64_t CountIn(int64_t piece) const {
      return std::clamp<int64_t>(count - piece * per_piece, 0, per_piece);
    }
  };

  Block BlockOf(int64_t rows, int64_t input_row, int64_t output_row) const {
    const int64_t count = rows * row_elements_;
    return {count, PaddedCount(DivideUp(count, pieces_), dtype_, shape_.on_device),
            input_row * row_elements_, output_row * row_elements_};
  }
  int64_t BytesInSlot(int64_t count) const {
    return PaddedCount(count, dtype_, shape_.on_device) * SizeOf(dtype_);
  }
  // Calls visit(first element in the tensor, count, place in the slot) for the step's pieces of one
  // of this member's tensors.
  void ForEachPiece(int64_t step, Slot slot, int64_t Block::*start, auto visit) const {
    for (int rail = 0; rail < shape_.rails; ++rail) {
      const int64_t piece = step * shape_.rails + rail;
      std::byte* place = slot.rail(rail);
      for (const Block& block : blocks_) {
        const int64_t count = block.CountIn(piece);
        if (count > 0 && block.*start >= 0) {
          visit(block.*start + piece * block.per_piece, count, place);
        }
        place += BytesInSlot(count);
      }
    }
  }

  const int64_t row_elements_;
  const DType dtype_;
  const WindowShape shape_;
  const Operand* const operand_;
  int64_t pieces_ = 0;
  absl::InlinedVector<Block, 4> blocks_;  // In the slot's order.
  absl::InlinedVector<size_t, 4> region_ends_;
  Block kept_;
};

// The rows that each member gives for one tensor of a group.
auto RowsOfTensor(const Item& item, int tensor) {
  return [&item, tensor](int member) {
    return item.rows[member * item.request->signature.tensors.size() + tensor];
  };
}

// There is a region for each site, with the blocks of its members.
class Allgather final : public BlockTransfer {
 public:
  Allgather(const Viewpoint& viewpoint, const Task& task, int tensor)
      : BlockTransfer(viewpoint, task, tensor) {
    const auto rows = RowsOfTensor(*task.item, tensor);
    const Offsets first = FirstRows(rows);
    CutIntoSteps(first.back());
    if (member_ >= 0) KeepBlock(rows(member_), 0, first[member_]);
    if (placement_.size() == 1) {
      EndRegion();
      return;
    }
    for (const std::vector<int>& members : placement_.sites) {
      for (const int member : members) {
        const bool own = member == member_;
        AddBlock(rows(member), own ? 0 : kNotHere, own ? kNotHere : first[member]);
      }
      EndRegion();
    }
  }

 private:
  absl::Status ExchangeRegions(std::byte* data, std::span<const int64_t> offsets,
                               Collectives& collectives) const override {
    return collectives.Allgather(data, offsets);
  }
};

// Each block goes to one member. The regions are what this site sends to each site, itself
// included, and then what each other site sends to it.
class DirectedTransfer : public BlockTransfer {
 protected:
  using BlockTransfer::BlockTransfer;

  // rows(from, to) is the size of a block.
  void LayOut(auto rows) {
    Offsets sent, received;
    if (member_ >= 0) {
      sent = FirstRows([&](int to) { return rows(member_, to); });
      received = FirstRows([&](int from) { return rows(from, member_); });
      KeepBlock(rows(member_, member_), sent[member_], received[member_]);
    }
    const auto add = [&](const std::vector<int>& senders, const std::vector<int>& receivers) {
      for (const int from : senders) {
        for (const int to : receivers) {
          if (from == to) continue;
          AddBlock(rows(from, to), from == member_ ? sent[to] : kNotHere,
                   to == member_ ? received[from] : kNotHere);
        }
      }
    };
    for (const std::vector<int>& site : placement_.sites) {
      add(placement_.here(), site);
      EndRegion();
    }
    for (const std::vector<int>& site : placement_.sites) {
      if (&site != &placement_.here()) add(site, placement_.here());
      EndRegion();
    }
  }

 private:
  absl::Status ExchangeRegions(std::byte* data, std::span<const int64_t> offsets,
                               Collectives& collectives) const override {
    std::vector<std::span<std::byte>> regions(offsets.size() - 1);
    for (size_t i = 0; i < regions.size(); ++i) {
      regions[i] = {data + offsets[i], data + offsets[i + 1]};
    }
    const size_t sites = placement_.sites.size();
    return collectives.Alltoall(std::span(regions).first(sites), std::span(regions).last(sites));
  }
};

class Alltoall final : public DirectedTransfer {
 public:
  Alltoall(const Viewpoint& viewpoint, const Task& task) : DirectedTransfer(viewpoint, task, 0) {
    const Splits splits(task.item->rows, placement_.size());
    CutIntoSteps(splits.by_sender() ? BusiestBySender(splits) : Busiest(splits));
    LayOut([&](int from, int to) { return splits.Rows(from, to); });
  }

 private:
  int64_t Busiest(const Splits& splits) const {
    int64_t most = 0;
    for (const std::vector<int>& site : placement_.sites) {
      int64_t sum = 0;
      for (const int member : site) {
        most = std::max(most, splits.Rows(member, member));
        for (int other = 0; other < placement_.size(); ++other) {
          if (other != member) sum += splits.Rows(member, other);
          if (!std::ranges::binary_search(site, other)) sum += splits.Rows(other, member);
        }
      }
      most = std::max(most, sum);
    }
    return most;
  }

  // The same, without visiting every pair of members.
  int64_t BusiestBySender(const Splits& splits) const {
    int64_t all = 0, most = 0;
    for (int member = 0; member < placement_.size(); ++member) all += splits.Rows(member, 0);
    for (const std::vector<int>& site : placement_.sites) {
      int64_t own = 0;
      for (const int member : site) own += splits.Rows(member, 0);
      const int64_t passing = own * (placement_.size() - 1) + (all - own) * std::ssize(site);
      most = std::max({most, own, passing});
    }
    return most;
  }
};

// A gather or a scatter: the root is at one end of every block, so its site is the busiest.
class RootedTransfer final : public DirectedTransfer {
 public:
  RootedTransfer(const Viewpoint& viewpoint, const Task& task, int tensor)
      : DirectedTransfer(viewpoint, task, tensor) {
    const Signature& signature = task.item->request->signature;
    const bool gathers = signature.kind == Kind::kGather;
    const int root = placement_.MemberOf(signature.root);
    const auto given = RowsOfTensor(*task.item, tensor);
    const auto rows = [&](int member) {
      return gathers ? given(member) : ShardRows(given(root), placement_.size(), member).second;
    };
    CutIntoSteps(std::max(FirstRows(rows).back() - rows(root), rows(root)));
    LayOut([&](int from, int to) -> int64_t {
      return (gathers ? to : from) == root ? rows(gathers ? from : to) : 0;
    });
  }
};

}  // namespace

std::unique_ptr<Transfer> MakeBlockTransfer(const Viewpoint& viewpoint, const Task& task,
                                            int tensor) {
  const Kind kind = task.item->request->signature.kind;
  if (kind == Kind::kAllgather) return std::make_unique<Allgather>(viewpoint, task, tensor);
  if (kind == Kind::kAlltoall) return std::make_unique<Alltoall>(viewpoint, task);
  return std::make_unique<RootedTransfer>(viewpoint, task, tensor);
}

}  // namespace hvd
