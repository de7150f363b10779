#include "window/device/device_route.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

namespace hvd {
namespace {

// A part has two slots, so that one step is exchanged while the GPUs work on the other. Steps
// through pinned memory are small and wait for the network, so there the part is cut into four.
constexpr int kPartDepth = 2, kPinnedRailDepth = 4;

// Has room for the rounding of any set's steps, as WindowShape::Whole() has for one set.
int64_t PartBytes(const SetSegment& segment) {
  const int64_t local = segment.local_size(), job = segment.job_size();
  const int64_t blocks = job + 2 * local * job;
  const int64_t slack = blocks * kDeviceAlignment + 8 * (local + 1) * kCacheLine;
  return kPartDepth * WholePages(segment.geometry().device_chunk_bytes + slack);
}

Placement OnGpus(const Placement& hosts, const DevicesChosen& devices, int member) {
  // Several hosts may be one machine, so a GPU's identity includes its host.
  std::map<std::pair<int, std::string>, int> ids;
  std::vector<int> id_of_member(hosts.size());
  for (int host = 0; host < hosts.sites.size(); ++host) {
    for (const int each : hosts.sites[host]) {
      id_of_member[each] = ids.try_emplace({host, devices.uuids[each]}, ids.size()).first->second;
    }
  }
  return Placement::Of(hosts.ranks, id_of_member, id_of_member[member]);
}

// The first seat on each GPU of a site.
std::vector<int> SeatPerGpu(const std::vector<int>& members, const DevicesChosen& devices) {
  std::vector<int> seats;
  std::set<std::string> seen;
  for (int seat = 0; seat < members.size(); ++seat) {
    if (seen.insert(devices.uuids[members[seat]]).second) seats.push_back(seat);
  }
  return seats;
}

int64_t WholeLines(int64_t bytes) { return std::max<int64_t>(bytes / kCacheLine, 1) * kCacheLine; }

}  // namespace

DeviceRoute::DeviceRoute(const SetSegment& segment, const DevicesChosen& devices, int member)
    : kind_(devices.route),
      placement_(kind_ == GpuRoute::kNccl ? OnGpus(segment.placement(), devices, member)
                                          : segment.placement()),
      part_bytes_(PartBytes(segment)),
      host_seats_(segment.placement().size_here()) {
  for (int site = 0; site < placement_.site; ++site) {
    const std::vector<int>& members = placement_.sites[site];
    if (std::ranges::binary_search(segment.placement().here(), members.front())) {
      first_seat_ += static_cast<int>(members.size());
    }
  }
  const Geometry& geometry = segment.geometry();
  // Pinned memory is scarce, so its steps are only as large as those of tensors in host memory.
  shape_ =
      WindowShape::Whole(placement_, IsExchanged(placement_, geometry), geometry.chunk_bytes, 2);
  shape_.on_device = true;
  if (kind_ != GpuRoute::kPinned) SplitIntoParts(geometry, devices);
}

void DeviceRoute::SplitIntoParts(const Geometry& geometry, const DevicesChosen& devices) {
  shape_.split = true;
  const size_t most_seats = std::ranges::max(placement_.sites, {}, &std::vector<int>::size).size();
  if (shape_.exchanged && kind_ == GpuRoute::kPeerPinned) {
    shape_.depth = kPinnedRailDepth;
    shape_.slot_bytes = part_bytes_ / kPinnedRailDepth;
    // Each GPU's slice is a host's usual chunk, since the waits of a step grow with the seats.
    shape_.chunk_bytes = std::min<int64_t>(geometry.chunk_bytes * most_seats,
                                           WholeLines(geometry.device_chunk_bytes / 4));
    shape_.rail_slot_bytes =
        WholePages(shape_.chunk_bytes + 2 * host_seats_ * placement_.size() * kDeviceAlignment);
    return;
  }
  shape_.depth = kPartDepth;
  shape_.slot_bytes = shape_.rail_slot_bytes = part_bytes_ / kPartDepth;
  shape_.chunk_bytes = geometry.device_chunk_bytes;
  if (!shape_.exchanged) {
    rail_seats_.resize(placement_.size_here());
    std::iota(rail_seats_.begin(), rail_seats_.end(), 0);
  } else {
    size_t rails = SIZE_MAX;
    for (const std::vector<int>& members : placement_.sites) {
      rails = std::min(rails, SeatPerGpu(members, devices).size());
    }
    rail_seats_ = SeatPerGpu(placement_.here(), devices);
    rail_seats_.resize(rails);
    // A part holds nearly a chunk of rows. Its rail fits beside them only if it is one slice long.
    if (most_seats > rails) shape_.chunk_bytes = WholeLines(shape_.chunk_bytes / 2);
  }
  shape_.rails = static_cast<int>(rail_seats_.size());
}

int64_t DeviceRoute::counter_bytes() const {
  return WholePages(host_seats_ * (sizeof(StepCounters) + sizeof(ExchangeCounter)));
}

int64_t DeviceRoute::shared_bytes() const {
  return counter_bytes() +
         (has_pinned_rail() ? WholePages(shape_.rail_slot_bytes * shape_.depth) : 0);
}

std::span<StepCounters> DeviceRoute::counters() const {
  return {reinterpret_cast<StepCounters*>(shared_->data()) + first_seat_, placement_.here().size()};
}

std::span<ExchangeCounter> DeviceRoute::exchange() const {
  auto* all =
      reinterpret_cast<ExchangeCounter*>(shared_->data() + host_seats_ * sizeof(StepCounters));
  return {all + first_seat_, static_cast<size_t>(shape_.exchanged ? shape_.rails : 0)};
}

Window DeviceRoute::WindowAt(std::byte* shared, std::span<std::byte* const> parts) const {
  Window window{shape_, counters(), exchange(), {parts.begin(), parts.end()}, {}};
  for (const int seat : rail_seats_) window.rails.push_back(parts[seat]);
  if (has_pinned_rail()) window.rails = {shared + counter_bytes()};
  if (!shape_.split) window.parts = window.rails;
  return window;
}

void DeviceRoute::ReleaseWaits() const {
  // A GPU compares counters by their signed difference, so a much larger value would look smaller.
  constexpr uint64_t kBeyondAllSteps = uint64_t{1} << 62;
  for (StepCounters& seat : counters()) {
    seat.entered = seat.put = seat.combined = seat.taken = kBeyondAllSteps;
  }
  for (ExchangeCounter& rail : exchange()) rail.exchanged = kBeyondAllSteps;
}

}  // namespace hvd
