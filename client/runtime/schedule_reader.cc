#include "client/runtime/schedule_reader.h"

#include "client/runtime/admission.h"
#include "client/runtime/riding.h"
#include "platform/status_macros.h"

namespace hvd {

absl::Status ScheduleReader::Read() {
  if (ring_.Read(frames_)) RaiseSignal(link_.segment().agent_signal());
  while (const auto frame = frames_.Pop()) {
    AgentRecord record;
    if (!wire::Decode(*frame, record)) return absl::InternalError("the schedule is malformed");
    HVD_RETURN_IF_ERROR(Apply(record));
  }
  return absl::OkStatus();
}

absl::Status ScheduleReader::Apply(AgentRecord& record) {
  absl::Status status;
  Match(
      record,
      [&](Batch& batch) {
        ProcessSet& set = lanes_.FindSet(batch.first().set);
        status = batch.cargo.empty() ? AdmitBatch(batch, set, ledger_, device_)
                                     : FinishFromCargo(batch, set, ledger_, completer_);
      },
      [&](Refusal& refusal) {
        const OpPtr op = ledger_.Claim(refusal.set, refusal.name);
        if (op) completer_.Finish(op, refusal.outcome.status());
      },
      [&](Overdue& overdue) {
        const OpPtr op = ledger_.Find(overdue.set, overdue.name);
        if (op) op->missing_ranks = std::move(overdue.missing);
      },
      [&](AllJoined& joined) {
        ledger_.EndJoin();
        completer_.FinishNamed(kJoinName, joined.last_rank);
      },
      [&](SetAdded& added) {
        status = lanes_.AddSet(added.set, added.ranks);
        if (status.ok() && IsPairSet(added.set)) messenger_.AddPairSet(added);
        if (status.ok() && !added.asked_alone) completer_.FinishNamed(kSetChangeName, added.set);
      },
      [&](SetFound& found) {
        completer_.FinishNamed(kSetSearchName, found.set, found.outcome.status());
      },
      [&](SetRemoved& removed) {
        status = messenger_.Advance().status();  // As for a shutdown.
        RemoveSet(removed.set);
      },
      [&](DevicesChosen& chosen) { device_.queue().Open(lanes_.FindSet(chosen.set), chosen); },
      [&](DeviceMemory& memory) { status = device_.queue().Receive(memory); },
      [&](TestRoute& test) { device_.queue().Test(test.set); },
      [&](DropRoute& drop) { device_.queue().Drop(drop.set); },
      [&](Shutdown& shutdown) {
        status = messenger_.Advance().status();  // Offers that came first still match.
        farewell_.Expect();
        const absl::Status reason = absl::CancelledError(shutdown.message);
        for (const OpPtr& op : ledger_.Close(reason)) completer_.Finish(op, reason);
        messenger_.Close(reason);
      },
      [&](Mail& mail) { status = messenger_.Receive(mail); },
      [&](PlanGranted& grant) { ledger_.Grant(grant); },
      [&](PlanRecalled& recall) { ledger_.Recall(recall); });
  return status;
}

void ScheduleReader::RemoveSet(int id) {
  for (const OpPtr& op : ledger_.RemoveSet(id)) completer_.Finish(op, RemovedInFlight(*op));
  lanes_.RemoveSet(id);
  messenger_.RemoveSet(id);
  completer_.FinishNamed(kSetChangeName, id);
}

}  // namespace hvd
