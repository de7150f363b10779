#include "window/set_segment.h"

namespace hvd {
namespace {

constexpr int kLanes = 3;

}  // namespace

SetSegment::SetSegment(Placement placement, const Geometry& geometry,
                       std::span<const int> host_of_rank)
    : placement_(std::move(placement)),
      geometry_(geometry),
      job_size_(static_cast<int>(host_of_rank.size())),
      counter_bytes_(
          WholePages(placement_.size_here() * (sizeof(StepCounters) + sizeof(ExchangeCounter)))) {
  const int host = placement_.site_ids[placement_.site];
  for (int rank = 0; rank < host_of_rank.size(); ++rank) {
    if (host_of_rank[rank] != host) continue;
    if (placement_.MemberOf(rank) >= 0) local_ranks_.push_back(local_size_);
    ++local_size_;
  }
  slots_at_ = {WholePages(sizeof(PlanBlock)) + kLanes * counter_bytes_};
  for (const Lane lane : {Lane::kScheduled, Lane::kPlanned, Lane::kHuddled}) {
    slots_at_.push_back(slots_at_.back() + WholePages(shape(lane).bytes()));
  }
  bytes_ = slots_at_.back();
  if (!IsExchanged(placement_, geometry_))
    bytes_ += WholePages(HuddleBlock::Bytes(placement_.size()));
}

HuddleBlock* SetSegment::huddle() const {
  if (IsExchanged(placement_, geometry_)) return nullptr;
  return reinterpret_cast<HuddleBlock*>(memory_->data() + slots_at_.back());
}

WindowShape SetSegment::shape(Lane lane) const {
  const WindowShape on_host = WindowShape::OnHost(placement_, geometry_);
  return lane != Lane::kScheduled && on_host.exchanged ? WindowShape{} : on_host;
}

std::byte* SetSegment::counters(Lane lane) const {
  return memory_->data() + WholePages(sizeof(PlanBlock)) + static_cast<int>(lane) * counter_bytes_;
}

Window SetSegment::window(Lane lane) const {
  const std::span by_seat(reinterpret_cast<StepCounters*>(counters(lane)), local_ranks_.size());
  std::byte* slots = memory_->data() + slots_at_[static_cast<int>(lane)];
  return {.shape = shape(lane),
          .counters = by_seat,
          .exchange = {reinterpret_cast<ExchangeCounter*>(by_seat.data() + by_seat.size()), 1},
          .parts = {slots},
          .rails = {slots}};
}

}  // namespace hvd
