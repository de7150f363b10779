#include "client/runtime/ledger.h"

#include <algorithm>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "client/runtime/huddles.h"
#include "client/runtime/riding.h"
#include "platform/status_macros.h"
#include "platform/timer.h"

namespace hvd {
namespace {

// Borrows the operation's request, which outlives the encoding.
Item ItemOf(const Op& op) { return {RequestPtr(RequestPtr(), &op.request), op.rows}; }

void StopWaitingElsewhere(Op& op) {
  if (std::exchange(op.waits_elsewhere, false) && --op.set->waiting_elsewhere == 0) {
    op.set->huddle->ComeBack();
  }
}

void MarkScheduled(Op& op) {
  StopWaitingElsewhere(op);
  op.stage = Op::Stage::kScheduled;
  if (op.submitted_at != 0) op.scheduled_at = SteadyNanos();
}

RankRecord TimesOf(const Op& op, const ProcessSet& set) {
  const Signature& signature = op.signature();
  const int64_t now = SteadyNanos();
  OpTimes times{.set = set.id,
                .name = op.request.name,
                .kind = signature.kind,
                .members_here = set.placement().size_here(),
                .tensor_count = static_cast<int>(signature.tensors.size()),
                .on_device = signature.on_device,
                .starts_batch = op.starts_batch || op.plan_item,
                .refused = !op.status.ok(),
                .came_as_cargo = op.came_as_cargo,
                .submitted = op.submitted_at,
                .scheduled = op.scheduled_at != 0 ? op.scheduled_at : now,
                .finished = now};
  if (!signature.tensors.empty()) times.first_tensor = signature.tensors.front();
  if (!op.rows.empty()) {
    times.first_tensor.shape[0] = signature.kind == Kind::kAlltoall
                                      ? std::reduce(op.rows.begin(), op.rows.end())
                                      : op.rows[0];
  }
  return times;
}

}  // namespace

absl::Status RemovedInFlight(const Op& op) {
  return absl::FailedPreconditionError(absl::StrCat(
      op.request.name, ": process set ", op.request.set, " was removed while it was in flight"));
}

absl::Status Ledger::Enter(const OpPtr& op) {
  mutex_.CheckHeld();
  HVD_RETURN_IF_ERROR(closed_);
  Request& request = op->request;
  const auto found = sets_.find(request.set);
  if (found == sets_.end()) {
    return Refuse(*op, absl::StrCat("there is no process set ", request.set));
  }
  if (!found->second) {
    return Refuse(*op, absl::StrCat("rank ", link_.topology().rank,
                                    " is not a member of process set ", request.set));
  }
  ProcessSet& set = *found->second;
  HVD_RETURN_IF_ERROR(FitToSet(set.placement(), *op));
  if (!request.signature.needs_every_rank) {
    if (joined_ && set.id == kGlobalSet) return Refuse(*op, "this rank is inside join()");
    if (callers_in_flight_ >= kMaxInFlight) {
      return Refuse(*op, absl::StrCat("the limit of ", kMaxInFlight,
                                      " collectives in flight has been reached"));
    }
  }
  if (request.name.empty()) request.name = absl::StrCat("noname.", set.unnamed_count++);
  NameEntry& entry = set.names[request.name];
  if (entry.in_flight) {
    return Refuse(*op,
                  "a collective of that name is already in flight on this rank; "
                  "wait for it, or use another name");
  }
  if (!request.signature.needs_every_rank) ++callers_in_flight_;
  entry.in_flight = op;
  op->entry = &entry;
  op->set = found->second;
  return absl::OkStatus();
}

absl::Status Ledger::Submit(const OpPtr& op, Manner manner) {
  const std::lock_guard lock(mutex_);
  HVD_RETURN_IF_ERROR(Enter(op));
  CountInFlightLocked(1);
  if (op->signature().kind == Kind::kJoin) joined_ = true;
  NoteRecent(*op);
  if (timeline() != TimelineState::kOff) op->submitted_at = SteadyNanos();

  if (op->signature().on_device) {
    if (held_.empty()) held_since_ = std::chrono::steady_clock::now();
    held_.push_back(op);
    held_bytes_ += op->signature().bytes();
    has_held_ = true;
    if (held_bytes_ >= manner.hold_bytes || manner.will_wait) ReleaseLocked();
    return absl::OkStatus();
  }
  ReleaseLocked();
  if (manner.will_wait && TryJoinHuddle(link_, *op->set, op)) return absl::OkStatus();
  if (SubmitElsewhere(op, manner.will_wait) && (manner.will_wait || link_.segment().in_demand())) {
    link_.segment().WakeAgent();
  }
  return absl::OkStatus();
}

absl::Status Ledger::SubmitAfterHuddle(const OpPtr& op) {
  const std::lock_guard lock(mutex_);
  op->stage = Op::Stage::kSubmitted;
  HVD_RETURN_IF_ERROR(closed_);
  const auto found = sets_.find(op->request.set);
  if (found == sets_.end() || found->second != op->set) return RemovedInFlight(*op);
  if (SubmitElsewhere(op, /*will_wait=*/false)) link_.segment().WakeAgent();
  return absl::OkStatus();
}

bool Ledger::SubmitElsewhere(const OpPtr& op, bool will_wait) {
  mutex_.CheckHeld();
  ProcessSet& set = *op->set;
  op->waits_elsewhere = set.huddle.has_value();
  if (op->waits_elsewhere && set.waiting_elsewhere++ == 0 && set.huddle->GoElsewhere()) {
    link_.segment().Notify(set.segment->local_ranks());
  }
  if (TryPlan(op, will_wait)) return false;
  std::optional<Parcel> parcel = will_wait ? ParcelToRide(set, *op) : std::nullopt;
  unsent_.Push(parcel ? RankRecord(ItemWithParcel{ItemOf(*op), *std::move(parcel)})
                      : RankRecord(ItemOf(*op)));
  FlushLocked();
  return true;
}

void Ledger::SubmitAgain(Op& op) {
  auto request = std::make_shared<Request>(op.request);
  request->signature.outputs_reserved = true;
  request->signature.unallocated_bytes = op.unallocated_bytes;
  request->signature.needs_every_rank = true;  // A member may have called join() meanwhile.
  {
    const std::lock_guard lock(mutex_);
    op.stage = Op::Stage::kSubmitted;
  }
  Send(Item{std::move(request), op.rows});
}

bool Ledger::TryPlan(const OpPtr& op, bool will_wait) {
  mutex_.CheckHeld();
  NameEntry& entry = *op->entry;
  const Item* item = entry.plan_item.get();
  ProcessSet& set = *op->set;
  if (!item || item->request->signature != op->signature() ||
      !std::equal(op->rows.begin(), op->rows.end(),
                  item->rows.begin() + set.member * std::ssize(op->rows))) {
    return false;
  }
  const Arrival arrival =
      ArriveAtPlan(set.segment->plans(), entry.plan, set.seat, set.placement().size());
  if (arrival == Arrival::kRevoked) {
    entry.plan_item = nullptr;
    return false;
  }
  op->stage = Op::Stage::kAtPlan;
  op->plan_item = entry.plan_item;
  set.waiting_at_plan[entry.plan.packed()] = op;
  if (arrival == Arrival::kCommitted) {
    set.NotifyOthers(link_.segment());
    if (!will_wait) link_.segment().Notify(link_.topology().local_rank);
  }
  return true;
}

void Ledger::NoteRecent(const Op& op) {
  RankBlock& block = link_.own_block();
  const uint64_t count = block.submitted.load(std::memory_order_relaxed);
  auto& text = block.recent[count % RankBlock::kRecentNames];
  // Atomic, because the agent may be reading an older name from this entry.
  const std::string& name = op.request.name;
  const size_t length = std::min(name.size(), sizeof(text) - 1);
  for (size_t i = 0; i <= length; ++i) {
    std::atomic_ref(text[i]).store(i < length ? name[i] : '\0', std::memory_order_relaxed);
  }
  const int64_t rows = op.rows.empty() ? 1 : std::reduce(op.rows.begin(), op.rows.end());
  block.submitted_bytes.store(block.submitted_bytes.load(std::memory_order_relaxed) +
                                  (op.operands.size() == 1 ? rows : 1) * op.signature().bytes(),
                              std::memory_order_relaxed);
  block.submitted.store(count + 1, std::memory_order_release);
}

void Ledger::Release(std::chrono::milliseconds age) {
  if (!has_held_) return;
  const std::lock_guard lock(mutex_);
  if (std::chrono::steady_clock::now() - held_since_ >= age) ReleaseLocked();
}

void Ledger::ReleaseLocked() {
  mutex_.CheckHeld();
  if (held_.empty()) return;
  for (const OpPtr& op : held_) unsent_.Push(RankRecord(ItemOf(*op)));
  held_.clear();
  held_bytes_ = 0;
  has_held_ = false;
  FlushLocked();
  link_.segment().WakeAgent();
}

void Ledger::Send(const RankRecord& record) {
  const std::lock_guard lock(mutex_);
  unsent_.Push(record);
  FlushLocked();
  link_.segment().WakeAgent();
}

void Ledger::Flush() {
  if (!has_unsent_) return;
  const std::lock_guard lock(mutex_);
  FlushLocked();
  link_.segment().WakeAgent();
}

void Ledger::FlushLocked() {
  mutex_.CheckHeld();
  // Set before writing: the agent may wake the progress thread for the rest before Write() returns.
  has_unsent_ = true;
  link_.own_block().submissions.Write(unsent_);
  has_unsent_ = !unsent_.unread().empty();
}

std::shared_ptr<const ProcessSet> Ledger::FindSet(int id) const {
  const std::lock_guard lock(mutex_);
  const auto found = sets_.find(id);
  return found == sets_.end() ? nullptr : found->second;
}

OpPtr Ledger::Find(int set, const std::string& name) const {
  const std::lock_guard lock(mutex_);
  return FindLocked(set, name);
}

OpPtr Ledger::FindLocked(int set, const std::string& name) const {
  mutex_.CheckHeld();
  const auto found_set = sets_.find(set);
  if (found_set == sets_.end() || !found_set->second) return nullptr;
  const auto found = found_set->second->names.find(name);
  return found == found_set->second->names.end() ? nullptr : found->second.in_flight;
}

OpPtr Ledger::Claim(int set, const std::string& name) {
  const std::lock_guard lock(mutex_);
  OpPtr op = FindLocked(set, name);
  if (!op || op->stage != Op::Stage::kSubmitted) return nullptr;
  MarkScheduled(*op);
  return op;
}

OpPtr Ledger::ClaimAtPlan(ProcessSet& set, uint32_t plan) {
  const std::lock_guard lock(mutex_);
  const auto found = set.waiting_at_plan.find(plan);
  if (found == set.waiting_at_plan.end()) return nullptr;
  OpPtr op = std::move(found->second);
  set.waiting_at_plan.erase(found);
  MarkScheduled(*op);
  return op;
}

void Ledger::ClaimFromHuddle(Op& op) {
  const std::lock_guard lock(mutex_);
  MarkScheduled(op);
}

void Ledger::Retire(Op& op) {
  const std::lock_guard lock(mutex_);
  StopWaitingElsewhere(op);
  const std::shared_ptr<ProcessSet> set = std::move(op.set);
  if (op.submitted_at != 0 && timeline() == TimelineState::kRecording) {
    unsent_.Push(TimesOf(op, *set));
    FlushLocked();
  }
  if (!op.signature().needs_every_rank) --callers_in_flight_;
  op.entry->in_flight = nullptr;
  if (!op.entry->plan_item) set->names.erase(op.request.name);
  CountInFlightLocked(-1);
}

void Ledger::CountInFlight(int change) {
  const std::lock_guard lock(mutex_);
  CountInFlightLocked(change);
}

void Ledger::CountInFlightLocked(int change) {
  mutex_.CheckHeld();
  const int before = in_flight_.fetch_add(change);
  if (before == 0) link_.own_block().busy.store(true);
  if (before + change > 0) return;
  link_.own_block().busy.store(false, std::memory_order_relaxed);
  removed_sets_.clear();
}

void Ledger::Grant(const PlanGranted& grant) {
  const std::lock_guard lock(mutex_);
  ProcessSet& set = *sets_.at(grant.item.request->set);
  std::string& name = set.name_of_plan_slot[grant.slot];
  if (const auto old = set.names.find(name);
      old != set.names.end() && old->second.plan.slot == grant.slot) {
    old->second.plan_item = nullptr;
    if (!old->second.in_flight) set.names.erase(old);
  }
  name = grant.item.request->name;
  NameEntry& entry = set.names[name];
  entry.plan = {grant.slot, grant.epoch};
  entry.plan_item = std::make_shared<const Item>(grant.item);
}

void Ledger::Recall(const PlanRecalled& recall) {
  const std::lock_guard lock(mutex_);
  auto waiting =
      sets_.at(recall.set)->waiting_at_plan.extract(PlanId{recall.slot, recall.epoch}.packed());
  if (waiting) waiting.mapped()->stage = Op::Stage::kSubmitted;
}

void Ledger::AddSet(int id, std::shared_ptr<ProcessSet> set) {
  const std::lock_guard lock(mutex_);
  sets_[id] = std::move(set);
}

void Ledger::Collect(ProcessSet& set, Op::Stage up_to, std::vector<OpPtr>& ops) {
  for (auto& [name, entry] : set.names) {
    if (!entry.in_flight || entry.in_flight->stage > up_to) continue;
    entry.in_flight->stage = Op::Stage::kScheduled;
    ops.push_back(entry.in_flight);
  }
}

std::vector<OpPtr> Ledger::RemoveSet(int id) {
  const std::lock_guard lock(mutex_);
  std::vector<OpPtr> ops;
  std::erase_if(held_, [&](const OpPtr& op) { return op->request.set == id; });
  if (auto node = sets_.extract(id); node && node.mapped()) {
    Collect(*node.mapped(), Op::Stage::kSubmitted, ops);
    removed_sets_.push_back(std::move(node.mapped()));
  }
  return ops;
}

std::vector<OpPtr> Ledger::Close(const absl::Status& reason) {
  const std::lock_guard lock(mutex_);
  closed_.Update(reason);
  held_.clear();
  std::vector<OpPtr> ops;
  for (auto& [id, set] : sets_) {
    if (set) Collect(*set, Op::Stage::kSubmitted, ops);
  }
  return ops;
}

std::vector<OpPtr> Ledger::Abandon() {
  const std::lock_guard lock(mutex_);
  std::vector<std::shared_ptr<ProcessSet>> sets = std::move(removed_sets_);
  for (auto& [id, set] : std::exchange(sets_, {})) {
    if (set) sets.push_back(std::move(set));
  }
  std::vector<OpPtr> ops;
  for (const auto& set : sets) {
    Collect(*set, Op::Stage::kScheduled, ops);
    set->waiting_at_plan.clear();
    set->huddling = nullptr;
  }
  return ops;
}

void Ledger::EndJoin() {
  const std::lock_guard lock(mutex_);
  joined_ = false;
  sets_.at(kGlobalSet)->unnamed_count = 0;
}

bool Ledger::joined() const {
  const std::lock_guard lock(mutex_);
  return joined_;
}

absl::Status Ledger::closed() const {
  const std::lock_guard lock(mutex_);
  return closed_;
}

}  // namespace hvd
