#include "daemon/negotiation/scheduler.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "daemon/negotiation/rules.h"
#include "platform/status_macros.h"
#include "proto/item_rules.h"

namespace hvd {

Scheduler::Scheduler(const HostTree& tree, int64_t fusion_bytes, RouteOptions routes)
    : tree_(tree), fusion_bytes_(fusion_bytes), trials_(tree, std::move(routes)) {
  sets_[kGlobalSet].members = RankSet::Range(0, tree.size());
}

void Scheduler::Add(Ready ready) {
  const RequestPtr request = ready.claims.front().request;
  const auto set = sets_.find(request->set);
  if (set == sets_.end()) return;
  const bool was_pending = set->second.pending.erase(request->name) > 0;
  // Until the shutdown has been sent, another host may already have finished such a call by a swap.
  const bool rides = held_shutdown_ && !ready.cargo.empty();
  if (closing_ && !was_pending && !rides) {
    if (request->name == kFarewellName) Append(Finished{});
    return;
  }
  if (const absl::Status status = Schedule(ready, set->second); !status.ok()) {
    entries_.emplace_back(Refusal{request->set, request->name, Outcome::Of(status)});
  }
  if (was_pending) ReleaseWhatWaitedFor(set->second);
}

void Scheduler::ReleaseWhatWaitedFor(Set& set) {
  if (set.held_removal) Add(*std::exchange(set.held_removal, std::nullopt));
  SendShutdownIfDue();
}

void Scheduler::SendShutdownIfDue() {
  const auto has_pending = [](const auto& entry) { return !entry.second.pending.empty(); };
  if (held_shutdown_ && std::ranges::none_of(sets_, has_pending)) {
    Append(*std::exchange(held_shutdown_, std::nullopt));
  }
}

absl::Status Scheduler::Schedule(Ready& ready, Set& set) {
  HVD_RETURN_IF_ERROR(CheckClaims(ready, set.members));
  const Request& request = ready.request();
  if (request.signature.kind == Kind::kAddProcessSet) {
    return AddSet(request.signature.values, /*asked_alone=*/false).status();
  }
  if (request.signature.kind == Kind::kRemoveProcessSet) {
    const auto doomed = sets_.find(request.signature.values.front());
    if (doomed == sets_.end() || doomed->second.pending.empty()) return RemoveSet(request);
    doomed->second.held_removal = std::move(ready);
    return absl::OkStatus();
  }
  if (request.signature.on_device) {
    HVD_ASSIGN_OR_RETURN(const bool may_run, trials_.Admit(request, set.members));
    AppendTrialEntries();
    if (!may_run) {
      set.pending.insert(request.name);
      held_for_trials_.push_back(std::move(ready));
      return absl::OkStatus();
    }
  }
  Claim& claim = ready.claims.front();
  Item item{std::move(claim.request), std::move(claim.rows)};
  if (!ready.cargo.empty()) {
    entries_.emplace_back(Batch{.items = {std::move(item)}, .cargo = std::move(ready.cargo)});
  } else if (!request.signature.outputs_reserved &&
             HasLargeGatheredResult(item, set.members.size())) {
    set.pending.insert(request.name);
    entries_.emplace_back(Batch{.items = {std::move(item)}, .sizes_only = true});
  } else {
    Fuse(std::move(item));
  }
  return absl::OkStatus();
}

void Scheduler::FindSet(const SetWanted& wanted) {
  if (closing_) return;
  if (wanted.is_pair_set) return AddPairSet(wanted.ranks);
  const absl::StatusOr<int> id = AddSet(wanted.ranks, /*asked_alone=*/true);
  entries_.emplace_back(SetFound{wanted.rank, id.value_or(0), Outcome::Of(id.status())});
}

void Scheduler::AddPairSet(const std::vector<int>& ranks) {
  if (ranks.size() != 2 || !IsRankList(ranks, tree_.size())) return;
  if (!pairs_.emplace(ranks[0], ranks[1]).second) return;
  const int id = kMaxProcessSets + static_cast<int>(pairs_.size());
  sets_[id] = {.members = RankSet::Of(ranks), .asked_alone = true};
  Append(SetAdded{id, ranks, /*asked_alone=*/true});
}

absl::StatusOr<int> Scheduler::AddSet(const std::vector<int>& ranks, bool asked_alone) {
  if (!IsRankList(ranks, tree_.size())) {
    return absl::InvalidArgumentError("a process set must list ranks of the job, each once");
  }
  RankSet members = RankSet::Of(ranks);
  for (const auto& [id, set] : sets_) {
    if (IsPairSet(id) || set.members != members || set.asked_alone != asked_alone) continue;
    if (asked_alone) return id;
    return absl::InvalidArgumentError(
        absl::StrCat("process set ", id, " already consists of ", members.Describe()));
  }
  const size_t counted = sets_.size() - pairs_.size();
  if (counted > kMaxProcessSets) {
    return absl::InvalidArgumentError(
        absl::StrCat("the limit of ", kMaxProcessSets, " process sets has been reached"));
  }
  int id = static_cast<int>(counted + freed_ids_.size());
  // Requests for a removed set may be on their way until every rank has asked for the new one.
  if (!freed_ids_.empty() && (!asked_alone || id > kMaxProcessSets)) {
    id = freed_ids_.front();
    freed_ids_.pop_front();
  }
  sets_[id] = {.members = std::move(members), .asked_alone = asked_alone};
  Append(SetAdded{id, ranks, asked_alone});
  return id;
}

absl::Status Scheduler::RemoveSet(const Request& request) {
  const int id = request.signature.values.front();
  if (id == kGlobalSet || !sets_.contains(id) || sets_[id].asked_alone) {
    return absl::InvalidArgumentError(absl::StrCat("there is no process set ", id, " to remove"));
  }
  Flush();
  last_set_on_gpus_ = -1;
  sets_.erase(id);
  trials_.RemoveSet(id);
  freed_ids_.push_back(id);
  Append(SetRemoved{id});
  return absl::OkStatus();
}

void Scheduler::Hear(const RouteVerdict& verdict) {
  trials_.Hear(verdict);
  FollowTrials();
}

void Scheduler::Tick() {
  trials_.Tick();
  FollowTrials();
}

void Scheduler::AppendTrialEntries() {
  for (Entry& entry : trials_.TakeEntries()) Append(std::move(entry));
}

void Scheduler::FollowTrials() {
  AppendTrialEntries();
  if (!trials_.TakeWhetherOneEnded()) return;
  for (Ready& ready : std::exchange(held_for_trials_, {})) Add(std::move(ready));
  trials_.ForgetRefusals();
  if (held_join_) EndJoin(*std::exchange(held_join_, std::nullopt));
}

bool Scheduler::SwitchGpusTo(int set) {
  if (std::exchange(last_set_on_gpus_, set) == set) return false;
  last_set_on_gpu_of_rank_.resize(tree_.size(), -1);
  bool switched = false;
  for (const int rank : sets_.at(set).members.List()) {
    switched |= std::exchange(last_set_on_gpu_of_rank_[rank], set) != set;
  }
  return switched;
}

void Scheduler::Fuse(Item item) {
  // A long search means many kinds of collective at once, and little to fuse.
  constexpr ptrdiff_t kLongestSearch = 16;
  const Signature& signature = item.request->signature;
  int64_t bytes = 0;
  for (const TensorSpec& tensor : signature.tensors) {
    bytes +=
        PaddedCount(tensor.elements(), tensor.dtype, signature.on_device) * SizeOf(tensor.dtype);
  }
  const auto last = open_.rbegin() + std::min(std::ssize(open_), kLongestSearch);
  auto open = std::find_if(open_.rbegin(), last, [&](const OpenBatch& candidate) {
    return CanFuse(candidate.batch.first(), *item.request);
  });
  if (open == last || fusion_bytes_ == 0 || open->bytes + bytes > fusion_bytes_ ||
      open->tensors + signature.tensors.size() > kMaxGroupTensors) {
    open_.emplace_back();
    open = open_.rbegin();
  }
  open->bytes += bytes;
  open->tensors += signature.tensors.size();
  open->batch.items.push_back(std::move(item));
}

void Scheduler::Flush(int64_t keep_below) {
  std::vector<OpenBatch> kept;
  for (OpenBatch& open : open_) {
    const Request& first = open.batch.first();
    if (open.bytes < std::min(keep_below, fusion_bytes_) && !first.signature.on_device &&
        CanFuse(first, first)) {
      kept.push_back(std::move(open));
    } else {
      if (first.signature.on_device) {
        open.batch.follows_other_set = SwitchGpusTo(first.set);
      } else {
        open.batch.pace = pace_;
      }
      entries_.emplace_back(std::move(open.batch));
    }
  }
  open_ = std::move(kept);
}

void Scheduler::Append(Entry entry) {
  Flush();
  entries_.push_back(std::move(entry));
}

void Scheduler::EndJoin(int last_rank) {
  if (!held_for_trials_.empty()) {
    held_join_ = last_rank;
  } else if (!closing_) {
    Append(AllJoined{last_rank});
  }
}

void Scheduler::ShutDown(int rank) {
  if (std::exchange(closing_, true)) return;
  held_shutdown_ = Closing{rank, tree_.RankAsSuspect(rank).host};
  SendShutdownIfDue();
}

}  // namespace hvd
