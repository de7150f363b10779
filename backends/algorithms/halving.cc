#include "backends/algorithms/halving.h"

#include <algorithm>
#include <array>
#include <utility>

#include "platform/status_macros.h"

namespace hvd {
namespace {

// The units of `count` slices from `first` on. They are two ranges if they pass the last slice.
std::array<Range, 2> RangesOf(std::span<const Range> slices, int first, int count) {
  const int size = static_cast<int>(slices.size()), last = first + count - 1;
  if (last < size) return {Range{slices[first].begin, slices[last].end}, Range{}};
  return {Range{slices[first].begin, slices.back().end},
          Range{slices.front().begin, slices[last - size].end}};
}

}  // namespace

Halving::Halving(AlgorithmContext& context, Group group)
    : context_(context),
      group_(std::move(group)),
      size_(static_cast<int>(group_.sites.size())),
      held_{size_} {
  while (held_.back() > 1) held_.push_back((held_.back() + 1) / 2);
}

absl::Status Halving::Connect() {
  if (std::exchange(connected_, true)) return absl::OkStatus();
  std::vector<int> peers;
  for (const int kept : std::span(held_).subspan(1)) {
    peers.push_back(group_.sites[Wrap(group_.position + kept)]);
    peers.push_back(group_.sites[Wrap(group_.position - kept)]);
  }
  std::ranges::sort(peers);
  peers.erase(std::unique(peers.begin(), peers.end()), peers.end());
  return context_.transport.Connect(peers);
}

int Halving::RanksBefore(size_t step, int position, int slice) const {
  if (step == 0) return group_.weights[position];
  const int kept = held_[step], own = RanksBefore(step - 1, position, slice);
  if (slice + kept >= held_[step - 1]) return own;
  return own + RanksBefore(step - 1, Wrap(position - kept), slice + kept);
}

absl::Status Halving::ReduceScatter(Payload& payload, std::span<const Range> slices) {
  HVD_RETURN_IF_ERROR(Connect());
  Transport& transport = context_.transport;
  const int position = group_.position;
  const int64_t origin = slices.front().begin;
  std::byte* const scratch =
      context_.incoming.Reserve((slices.back().end - origin) * payload.unit_bytes());
  const auto landing = [&](Range range) {
    return std::span(scratch + (range.begin - origin) * payload.unit_bytes(),
                     payload.Wire(range).size());
  };
  for (size_t step = 0; step + 1 < held_.size(); ++step) {
    const int kept = held_[step + 1], moving = held_[step] - kept;
    const int to = Wrap(position + kept), from = Wrap(position - kept);
    int receives = 0;
    for (const Range range : RangesOf(slices, position, moving)) {
      if (range.size() == 0) continue;
      HVD_RETURN_IF_ERROR(transport.Receive(group_.sites[from], landing(range)));
      ++receives;
    }
    for (const Range range : RangesOf(slices, to, moving)) {
      if (range.size() == 0) continue;
      payload.Seal(range);
      HVD_RETURN_IF_ERROR(transport.Send(group_.sites[to], payload.Wire(range)));
    }
    for (; receives > 0; --receives) HVD_RETURN_IF_ERROR(transport.AwaitReceive());
    for (int slice = 0; slice < moving; ++slice) {
      const Range range = slices[Wrap(position + slice)];
      if (range.size() == 0) continue;
      payload.Merge(range, RanksBefore(step, position, slice),
                    {landing(range).data(), RanksBefore(step, from, slice + kept)});
    }
  }
  return transport.AwaitSends();
}

}  // namespace hvd
