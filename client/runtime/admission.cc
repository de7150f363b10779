#include "client/runtime/admission.h"

#include "client/runtime/outputs.h"

namespace hvd {
namespace {

absl::Status AnswerSizes(const Item& item, const ProcessSet& set, Ledger& ledger) {
  const OpPtr op = ledger.Claim(set.id, item.request->name);
  if (!op) return NeverSubmitted(item);
  ProvideOutputs(item, set, *op);
  ledger.SubmitAgain(*op);
  return absl::OkStatus();
}

}  // namespace

absl::Status NeverSubmitted(const Item& item) {
  return absl::InternalError(item.request->name + " was scheduled, but never submitted here");
}

void Enqueue(LaneWork& lane, Work work) {
  work.done_at =
      lane.lane.Enqueue(MakeTransfers(lane.lane.viewpoint().At(work.pace), work.Tasks()));
  lane.queue.push_back(std::move(work));
}

absl::Status AdmitBatch(Batch& batch, ProcessSet& set, Ledger& ledger, DeviceWork& device) {
  if (batch.sizes_only) return AnswerSizes(batch.items.front(), set, ledger);
  const bool on_device = batch.first().signature.on_device;
  Work work{.items = std::move(batch.items),
            .pace = batch.pace,
            .follows_other_set = batch.follows_other_set};
  for (const Item& item : work.items) {
    const OpPtr& op = work.ops.emplace_back(ledger.Claim(set.id, item.request->name));
    if (op) {
      ProvideOutputs(item, set, *op);
      op->starts_batch = work.ops.size() == 1;
    } else if (!ledger.joined()) {
      return NeverSubmitted(item);
    }
  }
  if (on_device) {
    device.Add(set.id, std::move(work));
  } else {
    Enqueue(set.scheduled, std::move(work));
  }
  return absl::OkStatus();
}

bool AdmitPlans(ProcessSet& set, Ledger& ledger) {
  if (set.planned.lane.viewpoint().shape.depth == 0) return false;
  const uint64_t before = set.plans_admitted;
  while (const auto plan = CommittedPlan(set.segment->plans(), set.plans_admitted)) {
    OpPtr op = ledger.ClaimAtPlan(set, *plan);
    if (!op) break;
    ++set.plans_admitted;
    ProvideOutputs(*op->plan_item, set, *op);
    Work work;
    work.ops.push_back(std::move(op));
    Enqueue(set.planned, std::move(work));
  }
  return set.plans_admitted != before;
}

}  // namespace hvd
