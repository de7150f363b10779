#include "client/runtime/messenger.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "platform/status_macros.h"

namespace hvd {

absl::Status Messenger::Open() {
  const hvd_topology& topology = link_.topology();
  HVD_ASSIGN_OR_RETURN(const Fd descriptor, link_.ReceiveDescriptor());
  HVD_ASSIGN_OR_RETURN(
      auto memory,
      SharedMemory::Map(descriptor, PostSegment::Bytes(topology.local_size, topology.host_count)));
  segment_.emplace(std::move(memory), topology.local_size);
  Owner& owner = *this;
  // In the global set, a member's number is its rank.
  office_.emplace(owner, link_.segment(), *segment_, rank(),
                  ledger_.FindSet(kGlobalSet)->placement().here());
  return absl::OkStatus();
}

absl::Status Messenger::Submit(const OpPtr& op, PostCallPtr call) {
  turns_.CheckHeld();
  HVD_RETURN_IF_ERROR(closed_);
  const int id = call->label.set;
  const std::shared_ptr<const ProcessSet> set = ledger_.FindSet(id);
  const auto outsider = [&](int who) {
    return Refuse(*op, absl::StrCat("rank ", who, " is not a member of process set ", id));
  };
  if (!set || IsPairSet(id)) return outsider(rank());
  if (call->peer != kAnyRank && set->placement().MemberOf(call->peer) < 0) {
    return outsider(call->peer);
  }
  if (set->placement().size() == 1) return Refuse(*op, "the process set has no other rank");
  if (ops_.size() >= kMaxInFlight) {
    return Refuse(*op, absl::StrCat("the limit of ", kMaxInFlight,
                                    " sends and receives in flight has been reached"));
  }
  if (const auto found = removals_.find(id); found != removals_.end()) {
    call->label.removals = found->second;
  }
  call->in_set_of_two = set->placement().size() == 2;
  call->op = op.get();
  ops_.emplace(op.get(), op);
  ledger_.CountInFlight(1);
  office_->Add(std::move(call));
  CountBacklog();
  return absl::OkStatus();
}

absl::Status Messenger::Receive(const Mail& mail) { return office_->Receive(mail); }

absl::StatusOr<bool> Messenger::Advance() {
  absl::StatusOr<bool> progressed = office_->Advance();
  CountBacklog();
  return progressed;
}

// A backlog counts as an operation, so that the progress thread and a shutdown see to it.
void Messenger::CountBacklog() {
  const bool has_backlog = office_ && office_->has_backlog();
  if (std::exchange(backlog_counted_, has_backlog) == has_backlog) return;
  ledger_.CountInFlight(has_backlog ? 1 : -1);
}

void Messenger::NoteBlocked(const Op& op, std::string location) {
  const PostCall* call = office_ ? office_->FindUnmatched(&op) : nullptr;
  if (!call) return;
  call->op->missing_ranks = call->peer == kAnyRank ? "any rank" : absl::StrCat("rank ", call->peer);
  ledger_.Send(Blocked{.set = call->label.set,
                       .name = call->Describe(rank()),
                       .location = std::move(location),
                       .on_message = true,
                       .peer = call->peer});
}

bool Messenger::WithdrawReceive(const Op& op) {
  const PostCall* call = office_ ? office_->FindUnmatched(&op) : nullptr;
  if (!call || call->is_send) return false;
  office_->Withdraw(
      [&](const PostCall& each) { return each.op == &op; },
      [&](const PostCall& each) {
        return absl::AbortedError(each.Describe(rank()) + ": the caller has abandoned it");
      });
  return true;
}

void Messenger::OnMatched(const PostCall& call) {
  call.op->stage = Op::Stage::kScheduled;
  if (call.op->flags.load() & Op::kBlocked) ledger_.Send(Blocked{});
}

void Messenger::Finish(const PostCall& call, const absl::Status& status) {
  call.op->value = call.peer;
  Complete(ops_.extract(call.op).mapped(), status);
}

void Messenger::Complete(const OpPtr& op, const absl::Status& status) {
  op->status.Update(status);
  ledger_.CountInFlight(-1);
  completer_.Announce(op);
}

absl::Status Messenger::SetWasRemoved(const PostCall& call) const {
  return absl::FailedPreconditionError(absl::StrCat(call.Describe(rank()), ": process set ",
                                                    call.label.set,
                                                    " was removed while it was in flight"));
}

void Messenger::RemoveSet(int id) {
  ++removals_[id];
  office_->Withdraw([&](const PostCall& call) { return call.label.set == id; },
                    [&](const PostCall& call) { return SetWasRemoved(call); });
}

void Messenger::Close(const absl::Status& reason) {
  closed_.Update(reason);
  office_->Withdraw([](const PostCall&) { return true; }, [&](const PostCall&) { return reason; });
  for (auto& [peer, pair] : pairs_) {
    for (const PostCallPtr& call : std::exchange(pair.waiting, {})) Finish(*call, reason);
  }
}

void Messenger::End(const absl::Status& reason) {
  closed_.Update(reason);
  office_.reset();
  pairs_.clear();
  CountBacklog();
  for (const auto& [address, op] : std::exchange(ops_, {})) Complete(op, reason);
}

// A GPU's streams must take all transfers in one order with their peers' streams, or they could
// wait for each other in a circle. Only the schedule has such an order, so the bytes go as a
// broadcast between the two ranks.
void Messenger::MoveOnGpu(PostCallPtr call) {
  if (!closed_.ok()) return Finish(*call, closed_);
  if (call->in_set_of_two) {
    const Label& label = call->label;
    if (removals_[label.set] != label.removals) return Finish(*call, SetWasRemoved(*call));
    return BroadcastOnGpu(*call, label.set);
  }
  const auto [pair, is_new] = pairs_.try_emplace(call->peer);
  if (pair->second.set) return BroadcastOnGpu(*call, *pair->second.set);
  if (is_new) {
    auto request = std::make_shared<Request>();
    request->name = kPairSetName;
    request->signature.kind = Kind::kFindProcessSet;
    request->signature.values = {std::min(rank(), call->peer), std::max(rank(), call->peer)};
    ledger_.Send(Item{std::move(request), {}});
  }
  pair->second.waiting.push_back(std::move(call));
}

void Messenger::AddPairSet(const SetAdded& added) {
  if (added.ranks.size() != 2 || std::ranges::count(added.ranks, rank()) == 0) return;
  Pair& pair = pairs_[added.ranks[added.ranks[0] == rank() ? 1 : 0]];
  pair.set = added.set;
  for (const PostCallPtr& call : std::exchange(pair.waiting, {})) {
    BroadcastOnGpu(*call, added.set);
  }
}

void Messenger::BroadcastOnGpu(const PostCall& call, int set) {
  const OpPtr op = ops_.at(call.op);
  const int sender = call.is_send ? rank() : call.peer;
  auto broadcast = std::make_shared<Op>();
  broadcast->request.set = set;
  broadcast->request.name = absl::StrCat("send.number ", call.id, " of rank ", sender);
  Signature& signature = broadcast->request.signature;
  signature.kind = Kind::kBroadcast;
  signature.on_device = signature.needs_every_rank = true;
  signature.root = sender;
  signature.tensors = {{call.contents.dtype, {call.contents.elements}}};
  broadcast->operands = {{.input = *call.view}};
  if (!call.is_send) broadcast->operands[0].output = *call.view;
  broadcast->device_ordinal = op->device_ordinal;
  broadcast->finishes_on_gpu = op->finishes_on_gpu;
  broadcast->device = std::make_unique<DevicePart>(*op->device);
  broadcast->on_done = [this, op](Op& done) {
    const Turn turn(turns_);
    op->device->results_ready = done.device->results_ready;
    Complete(op, done.status);
  };
  const absl::Status refused = ledger_.Submit(broadcast, {.will_wait = true});
  if (!refused.ok()) return Finish(call, refused);
  op->value = call.peer;
  ops_.erase(call.op);
}

}  // namespace hvd
