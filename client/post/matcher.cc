#include "client/post/matcher.h"

#include <algorithm>

namespace hvd {
namespace {

bool Fits(const PostCall& receive, const Matcher::Arrival& arrival) {
  return (receive.peer == kAnyRank || receive.peer == arrival.sender) &&
         receive.label == arrival.offer.label;
}

}  // namespace

std::optional<Matcher::Pairing> Matcher::Add(PostCallPtr receive) {
  const auto found =
      std::ranges::find_if(arrivals_, [&](const Arrival& each) { return Fits(*receive, each); });
  if (found == arrivals_.end()) {
    receives_.push_back(std::move(receive));
    return std::nullopt;
  }
  Pairing pairing{std::move(receive), std::move(*found)};
  arrivals_.erase(found);
  return pairing;
}

std::optional<Matcher::Pairing> Matcher::Add(Arrival arrival) {
  const auto found = std::ranges::find_if(
      receives_, [&](const PostCallPtr& each) { return Fits(*each, arrival); });
  if (found == receives_.end()) {
    arrivals_.push_back(std::move(arrival));
    return std::nullopt;
  }
  Pairing pairing{std::move(*found), std::move(arrival)};
  receives_.erase(found);
  return pairing;
}

bool Matcher::RemoveOffer(int sender, int64_t id) {
  const auto found = std::ranges::find_if(
      arrivals_, [&](const Arrival& each) { return each.sender == sender && each.offer.id == id; });
  if (found == arrivals_.end()) return false;
  arrivals_.erase(found);
  return true;
}

std::vector<PostCallPtr> Matcher::RemoveReceives(absl::FunctionRef<bool(const PostCall&)> chosen) {
  std::vector<PostCallPtr> removed;
  removed.reserve(receives_.size());  // So that running out of memory leaves no holes.
  for (PostCallPtr& receive : receives_) {
    if (chosen(*receive)) removed.push_back(std::move(receive));
  }
  std::erase(receives_, nullptr);
  return removed;
}

}  // namespace hvd
