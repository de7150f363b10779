#include "window/set_segment.h"

#include <algorithm>

namespace hvd {
namespace {

constexpr int kLanes = 3;

// Rounds up to 64 KiB, the largest page in common use, because a GPU maps whole pages.
constexpr int64_t WholePages(int64_t bytes) { return (bytes + 0xffff) & ~int64_t{0xffff}; }

}  // namespace

SetSegment::SetSegment(Placement placement, const Geometry& geometry,
                       std::span<const int> host_of_rank)
    : placement_(std::move(placement)),
      geometry_(geometry),
      counter_bytes_(
          WholePages(placement_.size_here() * (sizeof(StepCounters) + sizeof(ExchangeCounter)))) {
  const int host = placement_.site_ids[placement_.site];
  for (int rank = 0, local_rank = 0; rank < host_of_rank.size(); ++rank) {
    if (host_of_rank[rank] != host) continue;
    if (placement_.MemberOf(rank) >= 0) local_ranks_.push_back(local_rank);
    ++local_rank;
  }
  slots_at_ = {WholePages(sizeof(PlanBlock)) + kLanes * counter_bytes_};
  for (const Lane lane : {Lane::kScheduled, Lane::kPlanned, Lane::kDevice}) {
    slots_at_.push_back(slots_at_.back() + WholePages(shape(lane).bytes()));
  }
}

WindowShape SetSegment::shape(Lane lane) const {
  if (lane == Lane::kDevice) {
    // Pinned memory is scarce, so this lane's steps are only as large as those between hosts.
    Geometry pinned = geometry_;
    pinned.device_chunk_bytes = geometry_.chunk_bytes;
    return WindowShape::OnDevice(placement_, pinned);
  }
  const WindowShape on_host = WindowShape::OnHost(placement_, geometry_);
  return lane == Lane::kPlanned && on_host.exchanged ? WindowShape{} : on_host;
}

std::byte* SetSegment::counters(Lane lane) const {
  return memory_->data() + WholePages(sizeof(PlanBlock)) + static_cast<int>(lane) * counter_bytes_;
}

Window SetSegment::window(Lane lane) const {
  const std::span by_seat(reinterpret_cast<StepCounters*>(counters(lane)), local_ranks_.size());
  return {shape(lane), memory_->data() + slots_at_[static_cast<int>(lane)], by_seat,
          reinterpret_cast<ExchangeCounter*>(by_seat.data() + by_seat.size())};
}

Window SetSegment::DeviceWindow(const Placement& on_gpus) const {
  // The host's GPUs share out the lane's counters in the order of their sites.
  int first_seat = 0;
  for (int site = 0; site < on_gpus.site; ++site) {
    if (std::ranges::binary_search(placement_.here(), on_gpus.sites[site].front())) {
      first_seat += static_cast<int>(on_gpus.sites[site].size());
    }
  }
  const Window whole = window(Lane::kDevice);
  return {WindowShape::OnDevice(on_gpus, geometry_), nullptr,
          whole.counters.subspan(first_seat, on_gpus.size_here()), whole.exchange + first_seat};
}

std::span<std::byte> SetSegment::device_counter_pages() const {
  return {counters(Lane::kDevice), static_cast<size_t>(counter_bytes_)};
}

}  // namespace hvd
