#include "daemon/negotiation/rank_set.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

namespace hvd {

RankSet RankSet::Range(int begin, int end) {
  RankSet set;
  set.Append({begin, end});
  return set;
}

RankSet RankSet::Of(std::span<const int> ascending) {
  RankSet set;
  for (const int rank : ascending) set.Append({rank, rank + 1});
  return set;
}

void RankSet::Append(Run run) {
  if (run.begin >= run.end) return;
  if (runs_.empty() || runs_.back().end < run.begin) {
    runs_.push_back(run);
  } else {
    runs_.back().end = std::max(runs_.back().end, run.end);
  }
}

int RankSet::size() const {
  int count = 0;
  for (const Run& run : runs_) count += run.end - run.begin;
  return count;
}

bool RankSet::Contains(int rank) const {
  const auto* run = std::ranges::upper_bound(runs_, rank, {}, &Run::end);
  return run != runs_.end() && run->begin <= rank;
}

bool RankSet::Contains(const RankSet& other) const { return (other - *this).empty(); }

std::vector<int> RankSet::List() const {
  std::vector<int> ranks;
  for (const Run& run : runs_) {
    for (int rank = run.begin; rank < run.end; ++rank) ranks.push_back(rank);
  }
  return ranks;
}

std::string RankSet::Describe() const {
  constexpr size_t kMostRuns = 16;
  std::string text = size() == 1 ? "rank " : "ranks ";
  for (size_t index = 0; index < std::min(runs_.size(), kMostRuns); ++index) {
    const Run& run = runs_[index];
    absl::StrAppend(&text, index > 0 ? ", " : "", run.begin);
    if (run.end - run.begin > 1) absl::StrAppend(&text, "-", run.end - 1);
  }
  return runs_.size() > kMostRuns ? text + ", ..." : text;
}

RankSet& RankSet::operator|=(const RankSet& other) {
  RankSet both;
  const Run* ours = runs_.begin();
  for (const Run& theirs : other.runs_) {
    for (; ours != runs_.end() && ours->begin < theirs.begin; ++ours) both.Append(*ours);
    both.Append(theirs);
  }
  for (; ours != runs_.end(); ++ours) both.Append(*ours);
  return *this = std::move(both);
}

RankSet RankSet::operator-(const RankSet& other) const {
  RankSet rest;
  for (Run run : runs_) {
    const auto* cut = std::ranges::upper_bound(other.runs_, run.begin, {}, &Run::end);
    for (; cut != other.runs_.end() && cut->begin < run.end; ++cut) {
      rest.Append({run.begin, cut->begin});
      run.begin = cut->end;
    }
    rest.Append(run);
  }
  return rest;
}

bool RankSet::IsValid() const {
  int last_end = -1;
  for (const Run& run : runs_) {
    if (run.begin <= last_end || run.end <= run.begin) return false;
    last_end = run.end;
  }
  return true;
}

}  // namespace hvd
