#include "rendezvous/suspicions.h"

#include <algorithm>
#include <vector>

#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace hvd::rendezvous {

void Suspicions::Hear(int64_t generation, const std::string& cause, Clock::duration age) {
  if (generation != generation_) {
    if (generation != generation_ + 1 || age >= kHealthyAge) *this = {};
    generation_ = generation;
    ++failures_;
  }
  const std::vector<absl::string_view> words = absl::StrSplit(cause, absl::ByAnyChar(" \n"));
  if (const auto host = std::ranges::find(words, "host"); words.end() - host > 1) {
    ++votes_[std::string(absl::StripSuffix(host[1], ":"))];
  }
}

std::optional<std::string> Suspicions::Culprit() const {
  if (failures_ < kFailuresInARow || votes_.empty()) return std::nullopt;
  // The two ends of a link tie. The later name is less often that of rank 0's host.
  return std::max_element(votes_.rbegin(), votes_.rend(),
                          [](const auto& a, const auto& b) { return a.second < b.second; })
      ->first;
}

}  // namespace hvd::rendezvous
