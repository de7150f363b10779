#include "daemon/negotiation/negotiator.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "daemon/negotiation/rules.h"
#include "platform/status_macros.h"

namespace hvd {
namespace {

// A stall or a wait is reported up the tree only once it is this many ticks old.
constexpr int64_t kStallAge = 2, kWaitAge = 3;

std::vector<RankSet> SourcesOf(const HostTree& tree, int host) {
  std::vector<RankSet> sources;
  for (const int rank : tree.ranks_of(host).List()) sources.push_back(RankSet::Of(rank));
  for (const HostTree::Branch& child : tree.ChildrenOf(host)) {
    sources.push_back(tree.RanksUnder(child));
  }
  return sources;
}

absl::Status Expect(bool condition, absl::string_view otherwise) {
  return condition ? absl::OkStatus() : absl::InternalError(otherwise);
}

bool IsAbout(const Pulse& pulse, const RankSet& ranks) {
  const auto within = [&](const auto& finding) {
    return !finding.ranks.empty() && ranks.Contains(finding.ranks);
  };
  const auto plausible = [](const Stall& stall) { return stall.ticks >> 40 == 0; };
  return std::ranges::all_of(pulse.stalls, within) && std::ranges::all_of(pulse.waits, within) &&
         std::ranges::all_of(pulse.stalls, plausible) && ranks.Contains(pulse.blocked) &&
         ranks.Contains(pulse.joined);
}

}  // namespace

Negotiator::Negotiator(std::shared_ptr<const HostTree> tree, int host, NegotiationOptions options)
    : tree_(std::move(tree)),
      host_(host),
      parent_(tree_->ParentOf(host)),
      local_ranks_(tree_->ranks_of(host).List()),
      options_(options),
      merger_(SourcesOf(*tree_, host)),
      stall_watch_(*tree_, merger_, options.stall),
      waits_(local_ranks_.size()) {
  merger_.AddSet(kGlobalSet, RankSet::Range(0, tree_->size()));
  int source = static_cast<int>(local_ranks_.size());
  for (const HostTree::Branch& child : tree_->ChildrenOf(host)) {
    neighbours_[child.host].source = source++;
  }
  if (parent_ >= 0) {
    neighbours_[parent_];
    if (tree_->host_count() == 2) swap_.emplace(*tree_);
  } else {
    scheduler_ = std::make_unique<Scheduler>(*tree_, options.fusion_bytes, options.routes);
  }
}

std::vector<int> Negotiator::Neighbours() const {
  std::vector<int> hosts;
  for (const auto& [host, neighbour] : neighbours_) hosts.push_back(host);
  return hosts;
}

void Negotiator::Submit(int local_rank, Item item, Cargo cargo) {
  if (ended_) return;
  const int rank = local_ranks_[local_rank];
  if (item.request->signature.kind == Kind::kFindProcessSet) {
    return SendUp(
        SetWanted{rank, item.request->signature.values, item.request->name == kPairSetName});
  }
  const absl::Status status =
      item.request->signature.kind == Kind::kJoin
          ? Join(local_rank, rank)
          : Merge(local_rank, {{{std::move(item.request), RankSet::Of(rank), std::move(item.rows)}},
                               clashes_,
                               std::move(cargo)});
  if (status.ok()) return;
  Blame({.kind = Failure::Kind::kRankMalformed,
         .suspects = {tree_->RankAsSuspect(rank)},
         .details = absl::StrCat("sent ", status.message())});
}

void Negotiator::Leave(int local_rank) {
  if (!ended_ && !closing()) SendUp(Leaving{local_ranks_[local_rank]});
}

void Negotiator::UseDevice(int local_rank, RankDevice device) {
  device.rank = local_ranks_[local_rank];
  if (!ended_) SendUp(std::move(device));
}

void Negotiator::Report(int local_rank, RouteVerdict verdict) {
  verdict.rank = local_ranks_[local_rank];
  if (!ended_) SendUp(std::move(verdict));
}

void Negotiator::Block(int local_rank, Blocked on) {
  LocalWait& wait = waits_[local_rank];
  if (wait.on.set != on.set || wait.on.name != on.name) wait.since = tick_;
  wait.on = std::move(on);
}

void Negotiator::Receive(int host, Message message) {
  if (ended_) return;
  Hear(host);
  if (const absl::Status status = Handle(neighbours_.at(host), message); !status.ok()) {
    Blame({.kind = Failure::Kind::kAgentMalformed,
           .suspects = {tree_->HostAsSuspect(host)},
           .details = std::string(status.message())});
  }
}

absl::Status Negotiator::Handle(Neighbour& from, Message& message) {
  const bool from_parent = from.source < 0;
  if (const auto* failure = std::get_if<Failure>(&message)) {
    Fail(*failure);
    return absl::OkStatus();
  }
  if (from_parent) {
    if (auto* entry = std::get_if<Entry>(&message)) return Apply(std::move(*entry));
    if (auto* offer = std::get_if<RootHalf>(&message)) return TakeOffer(std::move(*offer));
    return Expect(std::holds_alternative<Pulse>(message), "a message that only a child may send");
  }
  const RankSet& theirs = merger_.ranks_of(from.source);
  const auto check = [&](int rank) { return Expect(theirs.Contains(rank), "another host's rank"); };
  return Match(
      message,
      [&](Pulse& pulse) {
        HVD_RETURN_IF_ERROR(Expect(IsAbout(pulse, theirs), "a malformed heartbeat"));
        from.pulse = std::move(pulse);
        return absl::OkStatus();
      },
      [&](Ready& ready) { return Merge(from.source, std::move(ready)); },
      [&](Joined& joined) {
        HVD_RETURN_IF_ERROR(check(joined.last_rank));
        return Join(from.source, joined.last_rank);
      },
      [&]<typename AboutOneRank>(AboutOneRank& about) {
        if constexpr (requires { about.rank; }) {
          HVD_RETURN_IF_ERROR(check(about.rank));
          SendUp(std::move(about));
          return absl::OkStatus();
        }
        return absl::InternalError("a message that only a parent may send");
      });
}

absl::Status Negotiator::Merge(int source, Ready ready) {
  const Request& request = ready.request();
  if (closing() && request.name != kFarewellName) return absl::OkStatus();
  if (ready.clashes_seen < clashes_) {
    const auto clash = clashed_.find({request.set, request.name});
    if (clash != clashed_.end() && ready.clashes_seen < clash->second) return absl::OkStatus();
  }
  const bool changes_sets = TraitsOf(request.signature.kind).concerns_sets;
  if (request.signature.kind == Kind::kJoin || request.signature.kind == Kind::kFindProcessSet ||
      (changes_sets && (request.set != kGlobalSet || request.name != kSetChangeName))) {
    return absl::InternalError(absl::StrCat("a malformed request for ", request.name));
  }
  const bool may_offer = scheduler_ && tree_->host_count() == 2 && !ready.cargo.empty();
  const RequestPtr kept = ready.claims.front().request;
  HVD_RETURN_IF_ERROR(merger_.Add(source, std::move(ready), tick_, complete_));
  if (std::optional<Ready> half = may_offer ? merger_.MakeOffer(*kept) : std::nullopt) {
    actions_.messages.emplace_back(1, RootHalf{*std::move(half)});
  }
  PassOnComplete();
  return absl::OkStatus();
}

absl::Status Negotiator::TakeOffer(RootHalf offer) {
  if (!swap_) return absl::InternalError("an offer in a job of more than two hosts");
  HVD_ASSIGN_OR_RETURN(std::optional<Batch> batch, swap_->AddOffer(std::move(offer.half)));
  return batch ? Apply(*std::move(batch)) : absl::OkStatus();
}

absl::Status Negotiator::Join(int source, int rank) {
  if (closing()) return absl::OkStatus();
  HVD_RETURN_IF_ERROR(merger_.Join(source, complete_));
  PassOnComplete();
  const size_t children = neighbours_.size() - (parent_ >= 0 ? 1 : 0);
  if (merger_.joined_count() == local_ranks_.size() + children) SendUp(Joined{rank});
  return absl::OkStatus();
}

void Negotiator::PassOnComplete() {
  for (Ready& ready : complete_) {
    ready.clashes_seen = clashes_;
    std::optional<Batch> batch =
        swap_ && !ready.cargo.empty() ? swap_->AddOwn(ready) : std::nullopt;
    SendUp(std::move(ready));
    if (batch) Apply(*std::move(batch)).IgnoreError();  // The swap has made the same checks.
  }
  complete_.clear();
}

void Negotiator::SendUp(Message message) {
  if (!scheduler_) {
    actions_.messages.emplace_back(parent_, std::move(message));
    return;
  }
  Match(
      message, [&](Ready& ready) { scheduler_->Add(std::move(ready)); },
      [&](Joined& joined) { scheduler_->EndJoin(joined.last_rank); },
      [&](Leaving& leaving) { scheduler_->ShutDown(leaving.rank); },
      [&](RankDevice& device) { scheduler_->AddDevice(std::move(device)); },
      [&](RouteVerdict& verdict) { scheduler_->Hear(verdict); },
      [&](SetWanted& wanted) { scheduler_->FindSet(wanted); }, [&](Pulse& pulse) { Judge(pulse); },
      [](auto&) {});
  ApplyScheduled();
}

void Negotiator::ApplyScheduled() {
  RouteTrials::Findings findings = scheduler_->TakeFindings();
  for (std::string& warning : findings.warnings) actions_.warnings.push_back(std::move(warning));
  if (findings.failure) return Blame(*std::move(findings.failure));
  for (Entry& entry : scheduler_->TakeEntries()) {
    if (ended_) return;
    const absl::Status status = Apply(std::move(entry));
    if (!status.ok()) Blame({.details = absl::StrCat("the requests made for ", status.message())});
  }
}

absl::Status Negotiator::Apply(Entry entry) {
  Delivery delivery;
  int concerned = kGlobalSet;  // Subtrees with no member of this set do not hear of the entry.
  bool was_swapped = false;
  const auto concern = [&](int set) {
    concerned = set;
    return Expect(merger_.members(set), "word of no process set");
  };
  HVD_RETURN_IF_ERROR(Match(
      entry,
      [&](Batch& batch) {
        concerned = batch.first().set;
        return Admit(batch, was_swapped);
      },
      [&](Refusal& refusal) {
        concerned = refusal.set;
        return Refuse(refusal, delivery);
      },
      [&](Clash& clash) {
        clashed_[{clash.refusal.set, clash.refusal.name}] = ++clashes_;
        return Refuse(clash.refusal, delivery);
      },
      [&](AllJoined&) {
        merger_.EndJoin();
        return absl::OkStatus();
      },
      [&](SetAdded& added) {
        HVD_RETURN_IF_ERROR(
            Expect(added.set > 0 && (!IsPairSet(added.set) || added.ranks.size() == 2) &&
                       !merger_.members(added.set) && IsRankList(added.ranks, tree_->size()),
                   "a malformed process set"));
        if (!added.asked_alone) merger_.Forget(kGlobalSet, kSetChangeName);
        merger_.AddSet(added.set, RankSet::Of(added.ranks));
        return absl::OkStatus();
      },
      [&](SetFound& found) {
        return Expect(!found.outcome.status().ok() || merger_.members(found.set),
                      "word of no process set");
      },
      [&](SetRemoved& removed) {
        HVD_RETURN_IF_ERROR(Expect(removed.set != kGlobalSet && merger_.members(removed.set),
                                   "the removal of no process set"));
        merger_.Forget(kGlobalSet, kSetChangeName);
        merger_.RemoveSet(removed.set);
        return absl::OkStatus();
      },
      [&](DevicesChosen& chosen) {
        concerned = chosen.set;
        const RankSet* members = merger_.members(chosen.set);
        return Expect(members && members->size() == chosen.uuids.size(),
                      "a malformed list of GPUs");
      },
      [&](TestRoute& test) { return concern(test.set); },
      [&](DropRoute& drop) { return concern(drop.set); },
      [&](Overdue& overdue) {
        for (int local_rank = 0; local_rank < waits_.size(); ++local_rank) {
          const Blocked& on = waits_[local_rank].on;
          if (on.set == overdue.set && on.name == overdue.name) {
            delivery.concerned.push_back(local_rank);
          }
        }
        return concern(overdue.set);
      },
      [&](Closing& cause) {
        HVD_RETURN_IF_ERROR(
            Expect(cause.rank >= 0 && cause.rank < tree_->size(), "the shutdown of no rank"));
        departure_ = {.kind = Failure::Kind::kRankLeft, .suspects = {{cause.host, cause.rank}}};
        merger_.ForgetAll();
        return absl::OkStatus();
      },
      [&](Finished&) {
        ended_ = closing();
        return Expect(closing(), "an end without a shutdown");
      }));

  if (swap_) swap_->Follow(entry);
  for (const auto& [host, neighbour] : neighbours_) {
    if (neighbour.source >= 0 && !was_swapped && merger_.HasMember(neighbour.source, concerned)) {
      actions_.messages.emplace_back(host, entry);
    }
  }
  auto* clash = std::get_if<Clash>(&entry);
  delivery.entry = clash ? Entry(std::move(clash->refusal)) : std::move(entry);
  actions_.deliveries.push_back(std::move(delivery));
  return absl::OkStatus();
}

absl::Status Negotiator::Admit(const Batch& batch, bool& was_swapped) {
  const RankSet* members = merger_.members(batch.first().set);
  HVD_RETURN_IF_ERROR(Expect(members && CheckBatch(batch, *members).ok(), "a malformed batch"));
  for (const Item& item : batch.items) {
    const Request& request = *item.request;
    const std::optional<Merger::Pending> ours = merger_.Forget(request.set, request.name);
    // Ranks size their copies by the schedule, so it must be what they asked for.
    if (ours && !(ours->complete && ours->request->signature == request.signature)) {
      return absl::InternalError(absl::StrCat("a batch that misstates ", request.name));
    }
    was_swapped = ours && ours->offered && !batch.cargo.empty();
  }
  return absl::OkStatus();
}

absl::Status Negotiator::Refuse(const Refusal& refusal, Delivery& delivery) {
  HVD_RETURN_IF_ERROR(Expect(merger_.members(refusal.set) && !refusal.outcome.status().ok(),
                             "a malformed refusal"));
  const std::optional<Merger::Pending> ours = merger_.Forget(refusal.set, refusal.name);
  for (int local_rank = 0; ours && local_rank < local_ranks_.size(); ++local_rank) {
    if (ours->seen[local_rank]) delivery.concerned.push_back(local_rank);
  }
  return absl::OkStatus();
}

void Negotiator::Tick() {
  if (ended_) return;
  ++tick_;
  for (auto& [host, neighbour] : neighbours_) {
    if (++neighbour.silent_ticks <= options_.silence_ticks) continue;
    return Blame({.kind = Failure::Kind::kHostSilent,
                  .suspects = {tree_->HostAsSuspect(host)},
                  .amount = std::chrono::duration<double>(options_.silence_ticks * kTick).count()});
  }
  for (const auto& [host, neighbour] : neighbours_) {
    if (neighbour.source >= 0) actions_.messages.emplace_back(host, Pulse{});
  }
  if (scheduler_) scheduler_->Tick();
  SendUp(Survey());
}

Pulse Negotiator::Survey() const {
  Pulse own{.stalls = merger_.Stalls(tick_, kStallAge)};
  for (int source = 0; source < local_ranks_.size(); ++source) {
    const RankSet& rank = merger_.ranks_of(source);
    if (merger_.joined(source)) own.joined |= rank;
    const auto& [on, since] = waits_[source];
    if (on.name.empty() || tick_ - since < kWaitAge) continue;
    const Merger::Pending* pending = merger_.Find(on.set, on.name);
    if (on.on_message) own.stalls.push_back({on.set, on.name, rank, true, tick_ - since, on.peer});
    if (on.on_message ||
        (on.name == kJoinName ? merger_.joined(source) : pending && pending->seen[source])) {
      own.blocked |= rank;
      own.waits.push_back({on.set, on.name, on.location, rank, on.on_message});
    }
  }
  Pulse all;
  MergePulse(all, own);
  for (const auto& [host, neighbour] : neighbours_) MergePulse(all, neighbour.pulse);
  return all;
}

void Negotiator::Judge(Pulse& pulse) {
  if (tick_ < stale_until_) return;
  for (Stall& stall : pulse.stalls) stall.ticks = std::min(stall.ticks, tick_ - excused_until_);
  StallWatch::Verdict verdict = stall_watch_.Judge(pulse, tick_);
  for (std::string& warning : verdict.warnings) actions_.warnings.push_back(std::move(warning));
  if (verdict.failure) return Blame(*verdict.failure);
  for (Overdue& overdue : verdict.overdue) Apply(std::move(overdue)).IgnoreError();
  for (Clash& clash : verdict.clashes) {
    // A name that is complete has its place in the schedule already.
    const Merger::Pending* pending = merger_.Find(clash.refusal.set, clash.refusal.name);
    if (pending && pending->complete) continue;
    Apply(std::move(clash)).IgnoreError();
    stale_until_ = tick_ + (neighbours_.empty() ? 0 : 8);
  }
}

void Negotiator::Blame(Failure failure) {
  failure.reporter = tree_->names()[host_];
  Fail(std::move(failure));
}

void Negotiator::Fail(Failure failure) {
  if (std::exchange(ended_, true)) return;
  // A rank that has been told of a shutdown may exit before the others have finished closing. The
  // cause is still the rank that shut down.
  if (departure_ && failure.IsEndOfProcess() &&
      failure.suspects.front().rank != departure_->suspects.front().rank) {
    failure = *departure_;
  }
  for (const auto& [host, neighbour] : neighbours_) actions_.messages.emplace_back(host, failure);
  actions_.failure = std::move(failure);
}

Negotiator::Actions Negotiator::TakeActions(int64_t keep_below) {
  if (scheduler_ && scheduler_->has_waiting() && !ended_) {
    scheduler_->Flush(keep_below);
    ApplyScheduled();
  }
  return std::exchange(actions_, {});
}

}  // namespace hvd
