#include "client/runtime/lane_driver.h"

#include <algorithm>

#include "client/runtime/admission.h"
#include "client/runtime/huddles.h"
#include "platform/status_macros.h"

namespace hvd {

absl::Status LaneDriver::AddSet(int id, std::vector<int> ranks) {
  std::shared_ptr<ProcessSet> set;
  if (std::ranges::binary_search(ranks, link_.topology().rank)) {
    HVD_ASSIGN_OR_RETURN(auto segment, link_.ReceiveSet(std::move(ranks)));
    set = std::make_shared<ProcessSet>(id, std::move(segment), link_.topology().rank);
    sets_.push_back(set);
  }
  ledger_.AddSet(id, std::move(set));
  return absl::OkStatus();
}

void LaneDriver::RemoveSet(int id) {
  device_.RemoveSet(id);
  std::erase_if(sets_, [&](const auto& set) {
    if (set->id == id) removed_.push_back(set);
    return set->id == id;
  });
}

ProcessSet& LaneDriver::FindSet(int id) const {
  return **std::ranges::find(sets_, id, [](const auto& set) { return set->id; });
}

bool LaneDriver::AdvanceLanes() {
  bool progressed = false;
  for (const auto* sets : {&sets_, &removed_}) {
    for (const auto& set : *sets) {
      progressed |= SettleHuddle(*set, HuddlePatience::kWait, ledger_, completer_);
      progressed |= Advance(*set, set->huddled);
      progressed |= AdmitPlans(*set, ledger_);
      progressed |= Advance(*set, set->planned);
      progressed |= Advance(*set, set->scheduled);
    }
  }
  // Each operation in flight holds a reference to its set.
  if (!removed_.empty()) {
    std::erase_if(removed_, [](const auto& set) { return set.use_count() == 1; });
  }
  return progressed;
}

bool LaneDriver::GiveUpHuddles() {
  bool any = false;
  for (const auto& set : sets_) {
    any |= SettleHuddle(*set, HuddlePatience::kGiveUp, ledger_, completer_);
  }
  return any;
}

bool LaneDriver::Advance(ProcessSet& set, LaneWork& lane) {
  if (lane.queue.empty()) return false;
  bool progressed = lane.lane.Advance();
  if (progressed) {
    set.NotifyOthers(link_.segment());
    if (lane.lane.viewpoint().shape.exchanged) link_.segment().host().exchanger_bell.Ring();
  }
  while (!lane.queue.empty() && lane.queue.front().done_at <= lane.lane.passed()) {
    Finish(lane.queue.front());
    lane.queue.pop_front();
    progressed = true;
  }
  return progressed;
}

absl::StatusOr<bool> LaneDriver::AdvanceDevice() {
  // An operation is done once it is queued on the GPU, but after the generation's end the GPU could
  // never carry it out.
  if (link_.segment().host().ending.load() != Ending::kNone) return false;
  std::vector<Work> finished;
  absl::StatusOr<bool> progressed = device_.Advance(finished);
  for (const Work& work : finished) Finish(work);
  return progressed;
}

void LaneDriver::Finish(const Work& work) {
  for (size_t index = 0; index < work.ops.size(); ++index) {
    // An Adasum's batch moves no bytes. It only shows that all ranks agree to begin.
    if (work.item(index).request->signature.op == ReduceOp::kAdasum) {
      adasum_.Start(work.item(index), work.ops[index], sets_.front()->placement());
    } else if (work.ops[index]) {
      completer_.Finish(work.ops[index], absl::OkStatus());
    }
  }
}

void LaneDriver::Clear() {
  for (auto* sets : {&sets_, &removed_}) {
    for (const auto& set : *sets) {
      set->scheduled.queue.clear();
      set->planned.queue.clear();
      set->huddled.queue.clear();
    }
    sets->clear();
  }
}

}  // namespace hvd
