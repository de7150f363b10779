#include "window/transfer.h"

#include <algorithm>

#include "window/block_transfers.h"
#include "window/fused_transfers.h"
#include "window/shard_transfers.h"

namespace hvd {
namespace {

void AppendTensor(const Viewpoint& viewpoint, const Task& task, int index, Strand& strand) {
  const Signature& signature = task.item->request->signature;
  const int64_t count = signature.tensors[index].elements();
  if (task.operands.empty() || count == 0) return strand.Append(count, Strand::Zeros(), {});

  const Placement& placement = *viewpoint.placement;
  const Operand& operand = task.operands[index];
  const bool is_root = signature.root == placement.ranks[placement.here()[viewpoint.seat]];
  const bool takes_nothing = signature.kind == Kind::kBroadcast
                                 ? is_root && operand.input == operand.output
                                 : signature.kind == Kind::kReduce && !is_root;
  strand.Append(count, {&operand.input}, {takes_nothing ? nullptr : &operand.output});
}

// Within a site a reduce is cut as an allreduce is, so that the root does not sum alone.
bool IsSharded(Kind kind, const WindowShape& shape) {
  return kind == Kind::kReducescatter || TraitsOf(kind).has_shares ||
         (kind == Kind::kReduce && shape.exchanged);
}

}  // namespace

std::vector<Task> TasksOf(const Batch& batch) {
  std::vector<Task> tasks;
  tasks.reserve(batch.items.size());
  for (const Item& item : batch.items) tasks.push_back({&item, {}});
  return tasks;
}

Transfers MakeTransfers(const Viewpoint& viewpoint, std::span<const Task> tasks) {
  Transfers transfers;
  const auto add = [&](std::unique_ptr<Transfer> transfer) {
    if (transfer->steps() > 0) transfers.push_back(std::move(transfer));
  };
  const Signature& common = tasks.front().item->request->signature;
  // A scheduled Adasum moves nothing. The client builds it from other collectives.
  if (common.op == ReduceOp::kAdasum) return transfers;

  const bool sharded = IsSharded(common.kind, viewpoint.shape);
  absl::InlinedVector<Strand, 1> strands;
  for (const Task& task : tasks) {
    const auto& tensors = task.item->request->signature.tensors;
    for (int index = 0; index < tensors.size(); ++index) {
      if (common.RowsPerMember(1) > 0) {
        add(MakeBlockTransfer(viewpoint, task, index));
        continue;
      }
      Strand* strand = std::ranges::find(strands, tensors[index].dtype, &Strand::dtype);
      if (strand == strands.end()) strand = &strands.emplace_back(tensors[index].dtype);
      if (sharded) continue;
      AppendTensor(viewpoint, task, index, *strand);
      const int64_t padded =
          PaddedCount(strand->count(), strand->dtype(), viewpoint.shape.on_device);
      strand->Append(padded - strand->count(), Strand::Zeros(), {});
    }
  }
  for (Strand& strand : strands) {
    add(sharded            ? MakeShardedTransfer(viewpoint, tasks, strand.dtype())
        : common.Reduces() ? MakeReduction(viewpoint, common, std::move(strand))
                           : MakeBroadcast(viewpoint, common.root, std::move(strand)));
  }
  return transfers;
}

std::pair<int64_t, int64_t> ShardRows(int64_t rows, int members, int member) {
  const int64_t each = rows / members, extra = rows % members;
  return {member * each + std::min<int64_t>(member, extra), each + (member < extra ? 1 : 0)};
}

}  // namespace hvd
