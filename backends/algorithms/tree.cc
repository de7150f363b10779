#include "backends/algorithms/tree.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "platform/status_macros.h"

namespace hvd {

Tree::Tree(AlgorithmContext& context, const Group& group)
    : context_(context), position_(group.position) {
  const int corners = static_cast<int>(std::bit_floor(group.sites.size()));
  const int followers = static_cast<int>(group.sites.size()) - corners;
  const auto leader_of = [&](int corner) { return corner + std::min(corner, followers); };
  const auto ranks = [&](Range positions) {
    return std::accumulate(group.weights.begin() + positions.begin,
                           group.weights.begin() + positions.end, 0);
  };
  const auto meet = [&](int position, Range mine, Range theirs) {
    steps_.push_back({group.sites[position], mine, theirs, ranks(mine), ranks(theirs)});
  };

  const int corner = position_ < 2 * followers ? position_ / 2 : position_ - followers;
  if (position_ != leader_of(corner)) {
    leader_ = group.sites[leader_of(corner)];
    return;
  }
  has_follower_ = corner < followers;
  if (has_follower_) {
    meet(position_ + 1, {position_, position_ + 1}, {position_ + 1, position_ + 2});
  }
  for (int bit = 1; bit < corners; bit *= 2) {
    const auto face = [&](int of) {
      return Range{leader_of(of & -bit), leader_of((of & -bit) + bit)};
    };
    meet(leader_of(corner ^ bit), face(corner), face(corner ^ bit));
  }
}

std::vector<int> Tree::Peers() const {
  if (leader_) return {*leader_};
  std::vector<int> peers(steps_.size());
  std::ranges::transform(steps_, peers.begin(), &Step::site);
  return peers;
}

absl::Status Tree::Follow(std::span<const std::byte> share, std::span<std::byte> result) {
  Transport& transport = context_.transport;
  HVD_RETURN_IF_ERROR(transport.Send(*leader_, share));
  HVD_RETURN_IF_ERROR(transport.Receive(*leader_, result));
  HVD_RETURN_IF_ERROR(transport.AwaitReceive());
  return transport.AwaitSends();
}

absl::Status Tree::Finish(std::span<const std::byte> result) {
  if (has_follower_) HVD_RETURN_IF_ERROR(context_.transport.Send(steps_[0].site, result));
  return context_.transport.AwaitSends();
}

absl::Status Tree::Allreduce(Payload& payload, Range range) {
  const std::span<std::byte> data = payload.Wire(range);
  if (leader_) return Follow(data, data);
  Transport& transport = context_.transport;
  std::byte* const scratch = context_.incoming.Reserve(std::ssize(steps_) * std::ssize(data));
  const auto landing = [&](size_t k) { return std::span(scratch + k * data.size(), data.size()); };
  for (size_t k = 0; k < steps_.size(); ++k) {
    HVD_RETURN_IF_ERROR(transport.Receive(steps_[k].site, landing(k)));
  }
  for (size_t k = 0; k < steps_.size(); ++k) {
    const Step& step = steps_[k];
    if (k > 0 || !has_follower_) HVD_RETURN_IF_ERROR(transport.Send(step.site, data));
    HVD_RETURN_IF_ERROR(transport.AwaitReceive());
    HVD_RETURN_IF_ERROR(transport.AwaitSends());
    payload.Merge(range, step.my_ranks,
                  {landing(k).data(), step.their_ranks, step.theirs.begin < step.mine.begin});
  }
  return Finish(data);
}

absl::Status Tree::Allgather(std::byte* data, std::span<const int64_t> offsets) {
  const auto shares = [&](Range positions) {
    return std::span(data + offsets[positions.begin], data + offsets[positions.end]);
  };
  const std::span<std::byte> all = shares({0, std::ssize(offsets) - 1});
  if (leader_) return Follow(shares({position_, position_ + 1}), all);
  Transport& transport = context_.transport;
  for (const Step& step : steps_) {
    HVD_RETURN_IF_ERROR(transport.Receive(step.site, shares(step.theirs)));
  }
  for (size_t k = 0; k < steps_.size(); ++k) {
    if (k > 0 || !has_follower_) {
      HVD_RETURN_IF_ERROR(transport.Send(steps_[k].site, shares(steps_[k].mine)));
    }
    HVD_RETURN_IF_ERROR(transport.AwaitReceive());
  }
  return Finish(all);
}

// An allgather in which only the root has a share, so most messages are skipped.
absl::Status Tree::Broadcast(std::span<std::byte> data, int root) {
  Transport& transport = context_.transport;
  const auto has_root = [root](Range positions) {
    return positions.begin <= root && root < positions.end;
  };
  const auto fetch = [&](int site) {
    HVD_RETURN_IF_ERROR(transport.Receive(site, data));
    return transport.AwaitReceive();
  };
  if (leader_) {
    HVD_RETURN_IF_ERROR(position_ == root ? transport.Send(*leader_, data) : fetch(*leader_));
    return transport.AwaitSends();
  }
  for (size_t k = 0; k < steps_.size(); ++k) {
    if (has_root(steps_[k].theirs)) {
      HVD_RETURN_IF_ERROR(fetch(steps_[k].site));
    } else if (has_root(steps_[k].mine) && (k > 0 || !has_follower_)) {
      HVD_RETURN_IF_ERROR(transport.Send(steps_[k].site, data));
    }
  }
  return root == position_ + 1 ? transport.AwaitSends() : Finish(data);
}

}  // namespace hvd
