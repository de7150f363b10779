#include "client/runtime/executor.h"

#include <algorithm>
#include <bit>
#include <chrono>
#include <thread>

#include "absl/strings/str_cat.h"
#include "client/runtime/adasum.h"
#include "client/runtime/prepare.h"
#include "platform/status_macros.h"

namespace hvd {

// One thread's hold on the executor. Callbacks run after it, so that they may submit.
class Executor::Turn {
 public:
  explicit Turn(Executor& executor) : executor_(executor) { executor_.mutex_.lock(); }
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;
  ~Turn() {
    const std::vector<std::function<void()>> calls = std::exchange(executor_.after_turn_, {});
    executor_.mutex_.unlock();
    for (const auto& call : calls) call();
  }

 private:
  Executor& executor_;
};

absl::Status Executor::AddSet(int id, std::vector<int> ranks) {
  std::shared_ptr<ProcessSet> set;
  if (std::ranges::binary_search(ranks, link_.topology().rank)) {
    HVD_ASSIGN_OR_RETURN(auto segment, link_.ReceiveSet(std::move(ranks)));
    set = std::make_shared<ProcessSet>(id, std::move(segment), link_.topology().rank);
    sets_.push_back(set);
  }
  ledger_.AddSet(id, std::move(set));
  return absl::OkStatus();
}

bool Executor::Drive() {
  const Turn turn(*this);
  if (ended()) return false;
  if (link_.segment().host().ending.load() == Ending::kNone) return DriveLocked();
  // What the others had finished before the end is still good.
  while (DriveLocked()) {
  }
  EndLocked(link_.Ended(), false);
  return true;
}

bool Executor::DriveLocked() {
  ledger_.Flush();
  bool progressed = ReadSchedule();
  for (const auto* sets : {&sets_, &removed_}) {
    for (const auto& set : *sets) {
      progressed |= AdmitPlans(*set);
      progressed |= Advance(*set, set->planned);
      progressed |= Advance(*set, set->scheduled);
    }
  }
  if (device_.has_waiting() && !ended()) progressed |= AdvanceDevice();
  // Operations hold their set, so these have none left.
  if (!removed_.empty())
    std::erase_if(removed_, [](const auto& set) { return set.use_count() == 1; });
  if (closing_) SayFarewellIfIdle();
  return progressed;
}

bool Executor::AdvanceDevice() {
  // Work that is queued counts as finished, which it never will be once the generation has ended.
  if (link_.segment().host().ending.load() != Ending::kNone) return false;
  const absl::StatusOr<std::vector<Work>> queued = device_.Advance();
  if (!queued.ok()) {
    EndLocked(queued.status(), true);
    return true;
  }
  for (const Work& work : *queued) Finish(work);
  return !queued->empty();
}

bool Executor::ReadSchedule() {
  ByteRing& ring = link_.own_block().schedule;
  if (ring.empty() || ended()) return false;
  if (ring.Read(schedule_)) RaiseSignal(link_.segment().agent_signal());
  while (const auto frame = schedule_.Pop()) {
    AgentRecord record;
    const absl::Status status = wire::Decode(*frame, record)
                                    ? Apply(record)
                                    : absl::InternalError("the schedule is malformed");
    if (!status.ok()) {
      EndLocked(status, true);
      break;
    }
  }
  return true;
}

absl::Status Executor::Apply(AgentRecord& record) {
  absl::Status status;
  Match(
      record, [&](Batch& batch) { status = Admit(batch); },
      [&](Refusal& refusal) {
        const OpPtr op = ledger_.Claim(refusal.set, refusal.name);
        if (op) Finish(op, refusal.outcome.status());
      },
      [&](AllJoined& joined) {
        ledger_.EndJoin();
        FinishNamed(kJoinName, joined.last_rank);
      },
      [&](SetAdded& added) {
        status = AddSet(added.set, std::move(added.ranks));
        if (status.ok() && !added.asked_alone) FinishNamed(kSetChangeName, added.set);
      },
      [&](SetFound& found) { FinishNamed(kSetSearchName, found.set, found.outcome.status()); },
      [&](SetRemoved& removed) { ApplySetRemoved(removed.set); },
      [&](DevicesChosen& chosen) { status = device_.ChooseDevices(*FindSet(chosen.set), chosen); },
      [&](Shutdown& shutdown) {
        closing_ = true;
        const absl::Status reason = absl::CancelledError(shutdown.message);
        for (const OpPtr& op : ledger_.Close(reason)) Finish(op, reason);
      },
      [&](PlanGranted& grant) { ledger_.Grant(grant); },
      [&](PlanRecalled& recall) { ledger_.Recall(recall); },
      [&](DeviceWindow&) { status = device_.MapWindow(); });
  return status;
}

const std::shared_ptr<ProcessSet>& Executor::FindSet(int id) const {
  return *std::ranges::find(sets_, id, [](const auto& set) { return set->id; });
}

absl::Status Executor::Admit(Batch& batch) {
  ProcessSet& set = *FindSet(batch.first().set);
  const bool on_device = batch.first().signature.on_device;
  Work work{.items = std::move(batch.items), .pace = batch.pace};
  for (const Item& item : work.items) {
    const OpPtr& op = work.ops.emplace_back(ledger_.Claim(set.id, item.request->name));
    if (op) {
      op->status = ProvideOutputs(item, set.placement(), set.member, *op);
      op->starts_batch = work.ops.size() == 1;
    } else if (!ledger_.joined()) {
      return absl::InternalError(item.request->name + " was scheduled, but never submitted here");
    }
  }
  if (on_device) {
    device_.Add(set.id, std::move(work));
  } else {
    Enqueue(set.scheduled, std::move(work));
  }
  return absl::OkStatus();
}

void Executor::ApplySetRemoved(int id) {
  for (const OpPtr& op : ledger_.RemoveSet(id)) {
    Finish(op, absl::FailedPreconditionError(absl::StrCat(op->request.name, ": process set ", id,
                                                          " was removed while it was in flight")));
  }
  device_.RemoveSet(id);
  std::erase_if(sets_, [&](const auto& set) {
    if (set->id == id) removed_.push_back(set);
    return set->id == id;
  });
  FinishNamed(kSetChangeName, id);
}

bool Executor::AdmitPlans(ProcessSet& set) {
  if (set.planned.lane.viewpoint().shape.depth == 0) return false;
  const uint64_t before = set.plans_admitted;
  while (const auto plan = CommittedPlan(set.segment->plans(), set.plans_admitted)) {
    OpPtr op = ledger_.ClaimAtPlan(set, *plan);
    if (!op) break;
    ++set.plans_admitted;
    op->status = ProvideOutputs(*op->plan_item, set.placement(), set.member, *op);
    Work work;
    work.ops.push_back(std::move(op));
    Enqueue(set.planned, std::move(work));
  }
  return set.plans_admitted != before;
}

void Executor::Enqueue(LaneWork& lane, Work work) {
  work.done_at =
      lane.lane.Enqueue(MakeTransfers(lane.lane.viewpoint().At(work.pace), work.Tasks()));
  lane.queue.push_back(std::move(work));
}

bool Executor::Advance(ProcessSet& set, LaneWork& lane) {
  if (lane.queue.empty()) return false;
  bool progressed = lane.lane.Advance();
  if (progressed) {
    for (const int local_rank : set.segment->local_ranks()) {
      if (local_rank != link_.topology().local_rank) link_.segment().Notify(local_rank);
    }
    if (lane.lane.viewpoint().shape.exchanged) link_.segment().host().exchanger_bell.Ring();
  }
  while (!lane.queue.empty() && lane.queue.front().done_at <= lane.lane.taken()) {
    Finish(lane.queue.front());
    lane.queue.pop_front();
    progressed = true;
  }
  return progressed;
}

void Executor::SayFarewellIfIdle() {
  if (said_farewell_ || ended() || ledger_.in_flight() > 0) return;
  // A joined rank has work for which it has no operation.
  if (!sets_.front()->scheduled.queue.empty() || !device_.Poll().value_or(true)) return;
  said_farewell_ = true;
  auto farewell = std::make_shared<Request>(
      Request{.name = kFarewellName, .signature = {.needs_every_rank = true}});
  ledger_.Send(Item{std::move(farewell), {}});
}

absl::Status Executor::CheckAgent() {
  HVD_RETURN_IF_ERROR(link_.CheckAgent());
  const auto now = std::chrono::steady_clock::now();
  const uint32_t ticks = link_.segment().host().agent_ticks.load();
  // A long gap means that this process was held up itself, or had nothing to wait for.
  agent_silence_ += std::min<std::chrono::steady_clock::duration>(
      now - std::exchange(agent_checked_, now), std::chrono::milliseconds(200));
  if (std::exchange(agent_ticks_, ticks) != ticks) agent_silence_ = {};
  if (agent_silence_ < std::chrono::milliseconds(link_.welcome().silence_ms)) {
    return absl::OkStatus();
  }
  return absl::UnavailableError(absl::StrCat("the agent on host ", link_.host(),
                                             " has been silent for ",
                                             link_.welcome().silence_ms / 1000.0, " s"));
}

bool Executor::CheckHealth() {
  const Turn turn(*this);
  if (ended()) return true;
  const absl::Status agent = CheckAgent();
  // An agent that ends a generation says why before it hangs up, and Drive() will read that.
  if (!agent.ok() && link_.segment().host().ending.load() == Ending::kNone) EndLocked(agent, true);
  const absl::StatusOr<bool> dry = device_.Poll();
  if (!dry.ok()) EndLocked(dry.status(), true);
  return dry.value_or(true);
}

void Executor::End(const absl::Status& reason, bool ours) {
  const Turn turn(*this);
  EndLocked(reason, ours);
}

void Executor::EndLocked(const absl::Status& reason, bool ours) {
  if (ended()) return;
  if (ours) ledger_.Send(Abort{std::string(reason.message())});
  const absl::Status status = ours ? absl::UnavailableError(reason.message()) : reason;
  ledger_.Close(status);
  for (const auto* sets : {&sets_, &removed_}) {
    for (const auto& set : *sets) {
      set->scheduled.queue.clear();
      set->planned.queue.clear();
    }
  }
  for (const OpPtr& op : ledger_.Abandon()) {
    // An Adasum that is under way still uses the tensors. It ends with the failure of its steps.
    if (!op->in_adasum) Finish(op, status);
  }
  sets_.clear();
  removed_.clear();
  ended_ = true;
  link_.segment().Wake(link_.topology().local_rank);
}

void Executor::DrainDevice() {
  // Nobody else touches the device once the session has ended, so no turn is needed, and callers
  // are not kept from their errors while the GPU catches up.
  { const Turn last_before_the_end(*this); }
  // Draining also frees the streams of other ranks, which must know by then that all has failed.
  for (int waited = 0; device_.in_use() && waited < 1000 && !link_.HasEnded(); ++waited) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  device_.Drain();
}

void Executor::Urge(Op& op) {
  if (op.flags.fetch_or(Op::kUrgent) & (Op::kUrgent | Op::kDone)) return;
  link_.segment().host().demand.fetch_add(1);
  WakePeers();
}

void Executor::WakePeers() const {
  const HostSegment& segment = link_.segment();
  for (int local_rank = 0; local_rank < link_.topology().local_size; ++local_rank) {
    // A peer's waiting caller has done what it could already, and is left asleep.
    const RankBlock& block = segment.rank(local_rank);
    if (block.callers.load() == 0) segment.Notify(local_rank);
    if (!block.submissions.empty()) segment.WakeAgent();
  }
}

void Executor::BeginAdasum(const Item& item, const OpPtr& op) {
  AdasumJob job{.request = item.request, .op = op, .rank = link_.topology().rank};
  const Placement& placement = sets_.front()->placement();
  // Horovod's rule for GPUs, on which programs base their learning rate: hosts average first.
  if (item.request->signature.on_device && device_.has_nccl(kGlobalSet)) {
    job.leaves = placement.sites;
  } else {
    for (const int rank : placement.ranks) job.leaves.push_back({rank});
  }
  if (!std::has_single_bit(job.leaves.size())) {
    if (!op) return;
    return Finish(op, absl::UnimplementedError(absl::StrCat(
                          "Adasum needs a power of two of parts, but has ", job.leaves.size())));
  }
  job.submit = [this](const OpPtr& step) {
    absl::Status status = ledger_.Submit(step, {});
    if (status.ok()) return Urge(*step);
    step->status = std::move(status);
    std::exchange(step->on_done, {})(*step);
  };
  job.on_done = [this, op](const absl::Status& status) {
    // The other ranks would wait for this one's next step for ever.
    if (absl::IsResourceExhausted(status)) End(status, true);
    if (!op) return;
    const Turn turn(*this);
    if (op->device) op->device->results_ready = device_.gpu()->Record(device_.gpu()->stream());
    Finish(op, status);
  };
  if (op) op->in_adasum = true;
  after_turn_.emplace_back([job = std::move(job)] { StartAdasum(job); });
}

void Executor::FinishNamed(const char* name, int64_t value, const absl::Status& status) {
  if (const OpPtr op = ledger_.Claim(kGlobalSet, name)) {
    op->value = value;
    Finish(op, status);
  }
}

void Executor::Finish(const Work& work) {
  for (size_t index = 0; index < work.ops.size(); ++index) {
    if (work.item(index).request->signature.op == ReduceOp::kAdasum) {
      BeginAdasum(work.item(index), work.ops[index]);
    } else if (work.ops[index]) {
      Finish(work.ops[index], absl::OkStatus());
    }
  }
}

void Executor::Finish(const OpPtr& op, const absl::Status& status) {
  op->status.Update(status);
  ledger_.Retire(*op);
  if (op->on_done) {
    after_turn_.emplace_back([op] { std::exchange(op->on_done, {})(*op); });
  }
  const uint32_t flags = op->flags.fetch_or(Op::kDone);
  if (flags & Op::kUrgent) link_.segment().host().demand.fetch_sub(1);
  if (flags & Op::kBlocked) ledger_.Send(Blocked{});
  link_.own_block().caller_bell.Ring();
}

}  // namespace hvd
