#include "daemon/ranks/plan_table.h"

#include <algorithm>
#include <span>

namespace hvd {
namespace {

constexpr size_t kBuckets = 4096, kBucketSize = 8;

bool CanHavePlans(const SetSegment& segment) {
  return segment.window(SetSegment::Lane::kPlanned).shape.depth > 0 &&
         segment.placement().size() <= PlanBlock::kMaxMembers;
}

}  // namespace

PlanTable::PlanTable(std::shared_ptr<const SetSegment> segment, int capacity)
    : segment_(std::move(segment)),
      capacity_(CanHavePlans(*segment_) ? std::min(capacity, PlanBlock::kSlots) : 0) {}

bool PlanTable::SeenBefore(const Item& item) {
  seen_.resize(kBuckets * kBucketSize);
  const size_t hash = std::hash<std::string>()(wire::Encode(item));
  const std::span bucket(&seen_[hash % kBuckets * kBucketSize], kBucketSize);
  if (std::ranges::find(bucket, hash) != bucket.end()) return true;
  std::shift_right(bucket.begin(), bucket.end(), 1);
  bucket.front() = hash;
  return false;
}

std::optional<PlanGranted> PlanTable::Consider(const Item& item, Recalls& recalls) {
  const Request& request = *item.request;
  if (capacity_ == 0 || !request.recurs || request.signature.on_device ||
      request.signature.outputs_reserved || request.signature.op == ReduceOp::kAdasum ||
      slot_of_.contains(request.name) || !SeenBefore(item)) {
    return std::nullopt;
  }
  const int index = TakeSlot(recalls);
  slots_[index].item = item;
  slot_of_[request.name] = index;
  return PlanGranted{index, slots_[index].epoch, item};
}

int PlanTable::TakeSlot(Recalls& recalls) {
  if (free_.empty() && slots_.size() < capacity_) {
    slots_.emplace_back();
    return static_cast<int>(slots_.size()) - 1;
  }
  if (free_.empty()) {
    RevokeSlot(std::exchange(next_to_evict_, (next_to_evict_ + 1) % capacity_), recalls);
  }
  const int index = free_.back();
  free_.pop_back();
  return index;
}

void PlanTable::RevokeSlot(int index, Recalls& recalls) {
  const Slot slot = std::exchange(slots_[index], {.epoch = uint16_t(slots_[index].epoch + 1)});
  const uint64_t waiting = RevokePlan(segment_->plans(), {index, slot.epoch});
  const RequestPtr& request = slot.item.request;
  const int seats = segment_->placement().size();
  const auto rows = static_cast<ptrdiff_t>(request->signature.RowsPerMember(seats));
  for (int seat = 0; seat < seats; ++seat) {
    if (!(waiting >> seat & 1)) continue;
    const auto first_row = slot.item.rows.begin() + seat * rows;
    recalls.push_back({segment_->local_ranks()[seat],
                       {request->set, index, slot.epoch},
                       {request, {first_row, first_row + rows}}});
  }
  slot_of_.erase(request->name);
  free_.push_back(index);
}

void PlanTable::Revoke(const std::string& name, Recalls& recalls) {
  if (slot_of_.empty()) return;
  if (const auto found = slot_of_.find(name); found != slot_of_.end()) {
    RevokeSlot(found->second, recalls);
  }
}

void PlanTable::RevokeAll(Recalls& recalls) {
  for (int index = 0; index < slots_.size() && !slot_of_.empty(); ++index) {
    if (slots_[index].item.request) RevokeSlot(index, recalls);
  }
}

void PlanTable::RevokeStale(Recalls& recalls) {
  for (int index = 0; index < slots_.size(); ++index) {
    if (!slots_[index].item.request) continue;
    const uint64_t waiting = WaitingAtPlan(segment_->plans(), index);
    if (std::exchange(slots_[index].waiting, waiting) == waiting && waiting != 0) {
      RevokeSlot(index, recalls);
    }
  }
}

}  // namespace hvd
