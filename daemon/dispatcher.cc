#include "daemon/dispatcher.h"

#include "platform/status_macros.h"

namespace hvd {

absl::Status Dispatcher::RunTrial(const auto& order) {
  if (!context_.ranks.HasMemberOf(order.set)) return absl::OkStatus();
  HVD_RETURN_IF_ERROR(context_.engine.Run(order));
  context_.ranks.DeliverToMembers(order.set, order);
  return absl::OkStatus();
}

absl::Status Dispatcher::Dispatch(Negotiator::Delivery& delivery) {
  LocalRanks& ranks = context_.ranks;
  absl::Status status;
  Match(
      delivery.entry, [&](Batch& batch) { status = Run(std::move(batch)); },
      [&](Refusal& refusal) { ranks.Deliver(std::move(refusal), delivery.concerned); },
      [&](Overdue& overdue) { ranks.Deliver(std::move(overdue), delivery.concerned); },
      [&](AllJoined& joined) { ranks.Deliver(joined); },
      [&](SetAdded& added) { status = AddSet(std::move(added)); },
      [&](SetFound& found) { ranks.Deliver(std::move(found)); },
      [&](SetRemoved& removed) {
        context_.engine.RemoveSet(removed.set);
        ranks.Deliver(removed);
      },
      [&](DevicesChosen& chosen) { status = RunTrial(chosen); },
      [&](TestRoute& test) { status = RunTrial(test); },
      [&](DropRoute& drop) { status = RunTrial(drop); },
      [&](Closing&) {
        ranks.Deliver(Shutdown{Describe(context_.negotiator.departure().value_or(Failure{}))});
      },
      [](Finished&) {}, [](Clash&) {});
  return status;
}

int64_t Dispatcher::BytesToKeepBack() const {
  if (!context_.engine.busy()) return 0;
  return autotune_ ? autotune_->chunk_bytes() : context_.settings.geometry.chunk_bytes;
}

absl::Status Dispatcher::Run(Batch batch) {
  if (autotune_) {
    autotune_->Scheduled(batch);
    if (autotune_->done()) context_.ranks.AllowPlans(true);
  }
  if (!context_.ranks.HasMemberOf(batch.first().set)) return absl::OkStatus();
  if (batch.cargo.empty()) HVD_RETURN_IF_ERROR(context_.engine.Run(batch));
  context_.ranks.Deliver(std::move(batch));
  return absl::OkStatus();
}

absl::Status Dispatcher::AddSet(SetAdded added) {
  HVD_ASSIGN_OR_RETURN(auto segment, context_.engine.AddSet(added.set, added.ranks));
  context_.ranks.Deliver(std::move(added), std::move(segment));
  return absl::OkStatus();
}

}  // namespace hvd
