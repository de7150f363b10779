#include "client/runtime/executor.h"

#include <algorithm>
#include <chrono>
#include <new>
#include <numeric>
#include <thread>

#include "client/runtime/detach.h"
#include "platform/status_macros.h"

namespace hvd {

Executor::Executor(const AgentLink& link, Ledger& ledger, DeviceWork& device)
    : link_(link),
      ledger_(ledger),
      device_(device),
      completer_(link, ledger, turns_),
      adasum_(link, ledger, device, turns_, completer_,
              [this](const absl::Status& fault) { Abort(fault); }),
      lanes_(link, ledger, device, completer_, adasum_),
      farewell_(ledger, device, lanes_),
      messenger_(link, ledger, turns_, completer_),
      schedule_(link, ledger, device, completer_, lanes_, farewell_, messenger_),
      agent_(link) {}

absl::Status Executor::AddGlobalSet() {
  std::vector<int> all_ranks(link_.topology().size);
  std::iota(all_ranks.begin(), all_ranks.end(), 0);
  const Turn turn(turns_);
  HVD_RETURN_IF_ERROR(lanes_.AddSet(kGlobalSet, std::move(all_ranks)));
  return messenger_.Open();
}

absl::Status Executor::SubmitMessage(const OpPtr& op, PostCallPtr call) {
  const Turn turn(turns_);
  return messenger_.Submit(op, std::move(call));
}

void Executor::NoteBlockedMessage(const Op& op, std::string location) {
  const Turn turn(turns_);
  messenger_.NoteBlocked(op, std::move(location));
}

bool Executor::Drive() {
  const Turn turn(turns_);
  if (ended()) return false;
  try {
    if (link_.segment().host().ending.load() == Ending::kNone) return DriveLocked();
    // Collectives whose bytes the other ranks had delivered before the end can still succeed.
    while (DriveLocked()) {
    }
    EndLocked(link_.Ended());
  } catch (const std::bad_alloc&) {
    AbortLocked(SystemError("libhvd can't go on", ENOMEM));
  }
  return true;
}

bool Executor::DriveLocked() {
  turns_.CheckHeld();
  if (ended()) return false;
  ledger_.Flush();
  bool progressed = schedule_.has_unread();
  if (progressed) {
    if (const absl::Status status = schedule_.Read(); !status.ok()) AbortLocked(status);
  }
  if (!ended()) {
    const absl::StatusOr<bool> posted = messenger_.Advance();
    if (!posted.ok()) AbortLocked(posted.status());
    progressed |= posted.value_or(true);
  }
  progressed |= lanes_.AdvanceLanes();
  if (device_.has_work() && !ended()) {
    const absl::StatusOr<bool> queued = lanes_.AdvanceDevice();
    if (!queued.ok()) AbortLocked(queued.status());
    progressed |= queued.value_or(true);
  }
  if (!ended()) farewell_.SendIfIdle();
  return progressed;
}

bool Executor::CheckHealth() {
  const Turn turn(turns_);
  if (ended()) return true;
  const absl::Status agent = agent_.Check();
  // An agent that ends a generation writes the cause before it hangs up, and Drive() reports that.
  if (!agent.ok() && link_.segment().host().ending.load() == Ending::kNone) AbortLocked(agent);
  const absl::StatusOr<bool> dry = device_.Poll();
  if (!dry.ok()) AbortLocked(dry.status());
  return dry.value_or(true);
}

void Executor::GiveUpHuddles() {
  const Turn turn(turns_);
  if (ended()) return;
  try {
    // A huddle that was over after all may have left work on its lane.
    if (lanes_.GiveUpHuddles()) link_.segment().Wake(link_.topology().local_rank);
  } catch (const std::bad_alloc&) {
    AbortLocked(SystemError("libhvd can't go on", ENOMEM));
  }
}

bool Executor::Detach(Op& op) {
  const Turn turn(turns_);
  if (op.done()) return false;
  return (op.is_message && messenger_.WithdrawReceive(op)) || DetachFromCaller(op);
}

std::string Executor::MissingRanks(const Op& op) {
  const Turn turn(turns_);
  return op.stage == Op::Stage::kScheduled ? "" : op.missing_ranks;
}

void Executor::End(const absl::Status& reason) {
  const Turn turn(turns_);
  EndLocked(reason);
}

void Executor::Abort(const absl::Status& fault) {
  const Turn turn(turns_);
  AbortLocked(fault);
}

void Executor::AbortLocked(const absl::Status& fault) {
  turns_.CheckHeld();
  if (ended()) return;
  ledger_.Send(hvd::Abort{std::string(fault.message())});
  EndLocked(absl::UnavailableError(fault.message()));
}

void Executor::EndLocked(const absl::Status& reason) {
  turns_.CheckHeld();
  if (ended()) return;
  ledger_.Close(reason);
  messenger_.End(reason);
  lanes_.Clear();
  if (device_.in_use()) on_gpu_ = device_.queue().OpsOnGpu();
  for (const OpPtr& op : on_gpu_) op->status.Update(reason);
  for (const OpPtr& op : ledger_.Abandon()) {
    // An Adasum that is under way still uses the tensors. It ends when its steps have failed.
    if (!op->in_adasum && std::ranges::count(on_gpu_, op) == 0) completer_.Finish(op, reason);
  }
  ended_ = true;
  link_.segment().Wake(link_.topology().local_rank);
}

void Executor::DrainDevice() {
  // Waits out the turn that ended the session. No later turn touches the device, so the rest needs
  // no lock, and most callers get their errors while the GPU catches up.
  { const Turn turn(turns_); }
  // Draining also releases the streams of other ranks, which must know by then that all has failed.
  for (int waited = 0; device_.in_use() && waited < 1000 && !link_.HasEnded(); ++waited) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  // The drain may give up on a GPU that is slow. An operation's tensors must then be protected by
  // its event, and for those that have no use for one the drain is more patient.
  std::chrono::seconds patience{5};
  for (const OpPtr& op : on_gpu_) {
    op->device->results_ready = op->device->gpu->Record(op->device->gpu->stream());
    if (op->finishes_on_gpu) patience = std::chrono::seconds(60);
  }
  device_.Drain(patience);
  const Turn turn(turns_);
  for (const OpPtr& op : std::exchange(on_gpu_, {})) completer_.Finish(op, op->status);
}

}  // namespace hvd
