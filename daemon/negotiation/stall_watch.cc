#include "daemon/negotiation/stall_watch.h"

#include <algorithm>
#include <map>
#include <set>
#include <tuple>

#include "absl/strings/str_cat.h"

namespace hvd {
namespace {

constexpr size_t kMostStalls = 1024, kMostWaits = 32;
// Summed over the stalls of one pulse. Even if no two ranks are neighbours, they fit into a frame.
constexpr int kMostStalledRanks = 4 * kMaxRanks;
constexpr size_t kMostRanksListed = 32, kMostNamesListed = 6;

double Seconds(int64_t ticks) { return std::chrono::duration<double>(ticks * kTick).count(); }

// Keeps the `most` entries with the lowest keys, so that an entry that is kept at the root was kept
// in every subtree too, and lists all its ranks.
template <typename T>
void MergeByKey(std::vector<T>& into, const std::vector<T>& from, size_t most, auto key,
                auto merge) {
  into.insert(into.end(), from.begin(), from.end());
  std::ranges::sort(into, {}, key);
  std::vector<T> merged;
  for (T& next : into) {
    if (!merged.empty() && key(merged.back()) == key(next)) {
      merged.back().ranks |= next.ranks;
      merge(merged.back(), next);
    } else if (merged.size() < most) {
      merged.push_back(std::move(next));
    }
  }
  into = std::move(merged);
}

std::string NameInSet(int set, const std::string& name) {
  if (name == kJoinName) return "join()";
  return set == kGlobalSet ? name : absl::StrCat(name, " in process set ", set);
}

}  // namespace

void MergePulse(Pulse& into, const Pulse& from) {
  MergeByKey(
      into.stalls, from.stalls, kMostStalls,
      [](const Stall& stall) { return std::tie(stall.set, stall.name); },
      [](Stall& sum, const Stall& next) { sum.ticks = std::max(sum.ticks, next.ticks); });
  size_t kept = 0;
  for (int ranks = 0; kept < into.stalls.size() && ranks < kMostStalledRanks; ++kept) {
    ranks += into.stalls[kept].ranks.size();
  }
  into.stalls.resize(kept);
  MergeByKey(
      into.waits, from.waits, kMostWaits,
      [](const Wait& wait) { return std::tie(wait.set, wait.name, wait.location); },
      [](Wait&, const Wait&) {});
  into.blocked |= from.blocked;
  into.joined |= from.joined;
}

RankSet StallWatch::Missing(const Stall& stall, const Pulse& pulse) const {
  const RankSet* members = sets_.members(stall.set);
  if (!members) return {};
  if (members->Contains(stall.peer)) return RankSet::Of(stall.peer);
  const RankSet missing = *members - stall.ranks;
  return stall.set == kGlobalSet && !stall.needs_every_rank ? missing - pulse.joined : missing;
}

std::vector<Suspect> StallWatch::SuspectsAmong(const RankSet& ranks) const {
  std::vector<Suspect> suspects;
  std::set<int> hosts;
  for (const int rank : ranks.List()) {
    if (hosts.size() == kMostRanksListed) break;
    const bool is_new = hosts.insert(tree_.host_of_rank()[rank]).second;
    if (is_new) suspects.push_back(tree_.RankAsSuspect(rank));
  }
  return suspects;
}

StallWatch::Verdict StallWatch::Judge(const Pulse& pulse, int64_t tick) {
  Verdict verdict{.clashes = FindClashes(pulse), .overdue = FindOverdue(pulse)};
  const Stall* oldest = nullptr;
  for (const Stall& stall : pulse.stalls) {
    if ((!oldest || stall.ticks > oldest->ticks) && !Missing(stall, pulse).empty()) oldest = &stall;
  }
  const bool deadlocked = oldest && pulse.blocked.size() == tree_.size();
  deadlocked_ticks_ = deadlocked ? deadlocked_ticks_ + 1 : 0;
  if (!oldest || !verdict.clashes.empty()) return verdict;

  // Hosts' findings arrive with different delays, so a deadlock that one tick shows may be false.
  if (limits_.warning > 0 && deadlocked_ticks_ == 2) {
    verdict.warnings.push_back(
        "Every rank is blocked, on different collectives. Unless another thread submits what is "
        "missing, the job will not go on." +
        ListWaits(pulse));
  }
  if (limits_.failure > 0 && oldest->ticks >= limits_.failure) {
    verdict.warnings.push_back("The ranks marked ! are overdue, so the job shuts down." +
                               ListMissing(pulse, std::min(limits_.warning, limits_.failure)));
    const RankSet missing = Missing(*oldest, pulse);
    verdict.failure = {.kind = Failure::Kind::kStalled,
                       .suspects = SuspectsAmong(missing),
                       .details = absl::StrCat(NameInSet(oldest->set, oldest->name), " has waited ",
                                               Seconds(limits_.failure), " s for ",
                                               tree_.Describe(missing), ListWaits(pulse)),
                       .amount = Seconds(limits_.failure)};
  } else if (limits_.warning > 0 && oldest->ticks >= limits_.warning && tick >= next_warning_) {
    next_warning_ = tick + limits_.warning;
    verdict.warnings.push_back(absl::StrCat("Some ranks have waited ", Seconds(oldest->ticks),
                                            " s for collectives that others have not submitted.",
                                            ListWaits(pulse), ListMissing(pulse, limits_.warning)));
  }
  return verdict;
}

std::vector<Clash> StallWatch::FindClashes(const Pulse& pulse) const {
  // By set and the user's name, then by the whole name, which starts with the kind.
  std::map<std::pair<int, std::string>, std::map<std::string, RankSet>> namesakes;
  for (const Wait& wait : pulse.waits) {
    if (wait.name == kJoinName || wait.on_message) continue;
    namesakes[{wait.set, wait.name.substr(wait.name.find('.') + 1)}][wait.name] |= wait.ranks;
  }
  std::vector<Clash> clashes;
  for (const auto& [key, kinds] : namesakes) {
    RankSet blocked;
    std::string calls;
    for (const auto& [name, ranks] : kinds) {
      blocked |= ranks;
      absl::StrAppend(&calls, calls.empty() ? "" : "; ", ranks.Describe(), " sent ",
                      name.substr(0, name.find('.')));
    }
    const RankSet* members = sets_.members(key.first);
    if (kinds.size() < 2 || !members || blocked != *members) continue;
    for (const auto& [name, ranks] : kinds) {
      const absl::Status mismatch = absl::FailedPreconditionError(
          absl::StrCat(name, ": the ranks' calls are mismatched: ", calls));
      clashes.push_back({{key.first, name, Outcome::Of(mismatch)}});
    }
  }
  return clashes;
}

std::vector<Overdue> StallWatch::FindOverdue(const Pulse& pulse) const {
  std::vector<Overdue> overdue;
  for (const Stall& stall : pulse.stalls) {
    const bool is_awaited = std::ranges::any_of(pulse.waits, [&](const Wait& wait) {
      return !wait.on_message && wait.set == stall.set && wait.name == stall.name;
    });
    const RankSet missing = is_awaited ? Missing(stall, pulse) : RankSet();
    if (!missing.empty()) overdue.push_back({stall.set, stall.name, tree_.Describe(missing)});
  }
  return overdue;
}

std::string StallWatch::ListMissing(const Pulse& pulse, int64_t age) const {
  struct Debts {
    std::string names;
    size_t count = 0;
    bool overdue = false;
  };
  std::map<int, Debts> by_rank;
  for (const Stall& stall : pulse.stalls) {
    if (stall.ticks < age) continue;
    for (const int rank : Missing(stall, pulse).List()) {
      if (by_rank.size() == kMostRanksListed && !by_rank.contains(rank)) break;
      Debts& debts = by_rank[rank];
      debts.overdue |= limits_.failure > 0 && stall.ticks >= limits_.failure;
      if (++debts.count > kMostNamesListed) continue;
      absl::StrAppend(&debts.names, debts.count > 1 ? ", " : "", NameInSet(stall.set, stall.name));
    }
  }
  std::string text = "\nMissing ranks:";
  for (const auto& [rank, debts] : by_rank) {
    absl::StrAppend(&text, "\n", rank, debts.overdue ? "!" : "", ": [", debts.names,
                    debts.count > kMostNamesListed ? ", ...]" : "]");
  }
  return text;
}

std::string StallWatch::ListWaits(const Pulse& pulse) const {
  std::vector<Wait> waits = pulse.waits;
  std::ranges::sort(waits, {}, [](const Wait& wait) { return wait.ranks.runs()[0].begin; });
  std::string text;
  for (const Wait& wait : waits) {
    absl::StrAppend(&text, "\n  ", tree_.Describe(wait.ranks),
                    wait.ranks.size() == 1 ? " waits for " : " wait for ",
                    NameInSet(wait.set, wait.name), wait.location.empty() ? "" : " at ",
                    wait.location);
  }
  return text;
}

}  // namespace hvd
