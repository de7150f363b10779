#include "client/runtime/huddles.h"

#include "client/runtime/admission.h"
#include "client/runtime/outputs.h"
#include "proto/item_rules.h"
#include "window/parcels.h"

namespace hvd {
namespace {

// What the root would refuse goes to the root, so that every rank gets its message.
bool MayHuddle(const Request& request) {
  const Signature& signature = request.signature;
  return (signature.kind == Kind::kBarrier || ParcelFormat::Suits(signature)) &&
         signature.unallocated_bytes == 0 && CheckSignature(request).ok();
}

bool AllParcelsFit(const ParcelFormat& format, const Item& item, const Placement& placement) {
  const std::span<const int64_t> rows = item.rows;
  const size_t per_member = rows.size() / placement.size();
  for (int member = 0; member < placement.size(); ++member) {
    const auto theirs = rows.subspan(member * per_member, per_member);
    if (format.Bytes(placement.ranks[member], theirs) > Card::kParcelBytes) return false;
  }
  return true;
}

// Hands the set's huddle back to the threads that submit.
OpPtr ReleaseHuddle(ProcessSet& set) {
  OpPtr op = std::move(set.huddling);
  set.in_huddle.store(false, std::memory_order_release);
  return op;
}

void AskAgentInstead(const OpPtr& op, Ledger& ledger, Completer& completer) {
  if (const absl::Status refused = ledger.SubmitAfterHuddle(op); !refused.ok()) {
    completer.Finish(op, refused);
  }
}

}  // namespace

bool TryJoinHuddle(const AgentLink& link, ProcessSet& set, const OpPtr& op) {
  if (!set.huddle || set.in_huddle.load(std::memory_order_acquire)) return false;
  Huddle& huddle = *set.huddle;
  if (huddle.IsCalledOff() || !MayHuddle(op->request) || !huddle.WriteCard(op->request, op->rows)) {
    return false;
  }
  const ParcelFormat format(op->signature(), ParcelFormat::Sums::kAtTheEnd);
  const int rank = link.topology().rank;
  if (const int64_t bytes = format.Bytes(rank, op->rows); bytes <= Card::kParcelBytes) {
    format.Pack(rank, op->rows, op->operands, huddle.PlaceForParcel(bytes));
  }
  const bool last = huddle.Arrive();
  op->stage = Op::Stage::kInHuddle;
  set.huddling = op;
  set.in_huddle.store(true, std::memory_order_release);
  if (last) set.NotifyOthers(link.segment());
  return true;
}

bool SettleHuddle(ProcessSet& set, HuddlePatience patience, Ledger& ledger, Completer& completer) {
  if (!set.in_huddle.load(std::memory_order_acquire)) return false;
  Huddle& huddle = *set.huddle;
  if (!huddle.AllHaveArrived()) {
    if (patience == HuddlePatience::kWait && !huddle.IsCalledOff()) return false;
    if (huddle.TryWithdraw()) {
      AskAgentInstead(ReleaseHuddle(set), ledger, completer);
      return true;
    }
  }
  Op& op = *set.huddling;
  const Placement& placement = set.placement();
  std::optional<std::vector<int64_t>> rows = huddle.CompareCards();
  const bool agree = rows.has_value();
  // The item borrows the request, from an operation that is kept for as long.
  Item item{RequestPtr(RequestPtr(), &op.request),
            std::move(rows).value_or(std::vector<int64_t>())};
  if (!agree || HasLargeGatheredResult(item, placement.size())) {
    huddle.Leave();
    AskAgentInstead(ReleaseHuddle(set), ledger, completer);
    return true;
  }

  ledger.ClaimFromHuddle(op);
  op.starts_batch = true;
  ProvideOutputs(item, set, op);
  const ParcelFormat format(op.signature(), ParcelFormat::Sums::kAtTheEnd);
  const bool is_small = AllParcelsFit(format, item, placement);
  if (is_small) {
    const auto parcel_of = [&](int member) { return huddle.parcel_of(member); };
    format.Unpack(placement.ranks, set.member, item.rows, parcel_of, op.operands);
  }
  huddle.Leave();
  if (is_small) {
    completer.Finish(ReleaseHuddle(set), absl::OkStatus());
  } else {
    Enqueue(set.huddled, {.items = {std::move(item)}, .ops = {ReleaseHuddle(set)}});
  }
  return true;
}

}  // namespace hvd
