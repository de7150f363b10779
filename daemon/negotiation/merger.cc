#include "daemon/negotiation/merger.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "daemon/negotiation/cargo.h"
#include "platform/status_macros.h"
#include "proto/splits.h"

namespace hvd {
namespace {

// In a large set, a rank's even splits go on as one count. Parcels would need them in full.
void ShortenSplits(Ready& ready, int members) {
  if (ready.request().signature.kind != Kind::kAlltoall || members <= kMostMembersWithFullSplits)
    return;
  ready.cargo.clear();
  Claim& claim = ready.claims.front();
  if (claim.ranks.size() == 1 && claim.rows.size() == members && AreEven(claim.rows)) {
    claim.rows = std::vector{claim.rows.front()};
  }
}

// Two claims of an alltoall merge in full if either is in full.
void MatchSplits(Claim& claim, const Claim& other, int members) {
  if (claim.rows.size() == claim.ranks.size() && other.rows.size() > other.ranks.size()) {
    claim.rows = FullSplits(claim.rows, members);
  }
}

void Absorb(Claim& into, Claim& from, int members) {
  MatchSplits(into, from, members);
  MatchSplits(from, into, members);
  if (!from.rows.empty()) {
    const size_t per_rank = from.rows.size() / from.ranks.size();
    auto rows = from.rows.begin();
    for (const RankSet::Run& run : from.ranks.runs()) {
      const int before = (into.ranks & RankSet::Range(0, run.begin)).size();
      const auto count = static_cast<ptrdiff_t>((run.end - run.begin) * per_rank);
      into.rows.insert(into.rows.begin() + before * per_rank + (rows - from.rows.begin()), rows,
                       rows + count);
      rows += count;
    }
  }
  into.ranks |= from.ranks;
}

// Every rank may have asked for something else. A few claims prove the mismatch, and fit into a
// frame.
void DropSurplusClaims(Ready& ready) {
  constexpr size_t kMostClaims = 16;
  if (ready.claims.size() <= kMostClaims) return;
  std::ranges::sort(ready.claims, {},
                    [](const Claim& claim) { return claim.ranks.runs()[0].begin; });
  ready.claims.resize(kMostClaims);
}

bool HasCargo(const Merger::Pending& pending) {
  return !pending.lacks_cargo && pending.ready.claims.size() == 1;
}

}  // namespace

Merger::Merger(std::vector<RankSet> sources)
    : sources_(std::move(sources)), joined_(sources_.size()) {}

void Merger::AddSet(int id, RankSet members) {
  Set& set = sets_[id];
  for (const RankSet& source : sources_) {
    if (!set.by_source.emplace_back(source & members).empty()) ++set.sources;
  }
  set.size = members.size();
  set.members = std::move(members);
}

const RankSet* Merger::members(int set) const {
  const auto found = sets_.find(set);
  return found == sets_.end() ? nullptr : &found->second.members;
}

absl::Status Merger::Check(const Set& set, int source, const Ready& ready) {
  RankSet unclaimed = set.by_source[source];
  for (const Claim& claim : ready.claims) {
    const Request& request = *claim.request;
    const bool same = request.set == ready.request().set && request.name == ready.request().name;
    if (!same || claim.ranks.empty() || !unclaimed.Contains(claim.ranks) ||
        !request.signature.HasRowsOf(claim.rows.size(), claim.ranks.size(), set.size)) {
      return absl::InternalError(absl::StrCat("a malformed request for ", request.name));
    }
    if (ready.claims.size() > 1) unclaimed = unclaimed - claim.ranks;
  }
  const Claim& claim = ready.claims.front();
  if (!ready.cargo.empty() &&
      (ready.claims.size() > 1 ||
       !IsCargoOf(ready.cargo, claim.request->signature, claim.ranks, claim.rows))) {
    return absl::InternalError(absl::StrCat("a malformed parcel for ", claim.request->name));
  }
  return absl::OkStatus();
}

absl::Status Merger::Add(int source, Ready ready, int64_t tick, std::vector<Ready>& complete) {
  const RequestPtr request = ready.claims.front().request;
  const auto found = sets_.find(request->set);
  // The set's removal is on its way down, and will fail the collective.
  if (found == sets_.end()) return absl::OkStatus();
  Set& set = found->second;
  ShortenSplits(ready, set.size);
  HVD_RETURN_IF_ERROR(Check(set, source, ready));

  Pending& pending = set.pending[request->name];
  if (!pending.request) {
    pending.request = request;
    pending.seen.resize(sources_.size());
    pending.absent = set.sources;
    pending.since = tick;
  }
  if (pending.complete || std::exchange(pending.seen[source], true)) {
    return absl::InternalError(absl::StrCat("a second request for ", request->name));
  }
  --pending.absent;
  pending.lacks_cargo |= ready.cargo.empty();
  if (!pending.lacks_cargo) {
    pending.cargoes.resize(sources_.size());
    pending.cargoes[source] = std::move(ready.cargo);
  }
  for (Claim& claim : ready.claims) {
    auto& claims = pending.ready.claims;
    const auto alike = std::ranges::find_if(claims, [&](const Claim& other) {
      return other.request->signature == claim.request->signature;
    });
    if (alike == claims.end()) {
      claims.push_back(std::move(claim));
    } else {
      Absorb(*alike, claim, set.size);
    }
  }
  CompleteIfDue(pending, complete);
  return absl::OkStatus();
}

void Merger::CompleteIfDue(Pending& pending, std::vector<Ready>& complete) const {
  if (pending.absent > 0) {
    const Request& request = *pending.request;
    if (pending.absent > joined_count_ || request.set != kGlobalSet ||
        request.signature.needs_every_rank) {
      return;
    }
    for (int source = 0; source < sources_.size(); ++source) {
      if (!pending.seen[source] && !joined_[source]) return;
    }
  }
  pending.complete = true;
  if (pending.absent == 0 && HasCargo(pending)) {
    pending.ready.cargo = Consolidate(pending.cargoes, pending.request->signature);
  }
  DropSurplusClaims(pending.ready);
  complete.push_back(std::move(pending.ready));
}

std::optional<Ready> Merger::MakeOffer(const Request& request) {
  const auto set = sets_.find(request.set);
  if (set == sets_.end() || set->second.by_source.back().empty()) return std::nullopt;
  const auto found = set->second.pending.find(request.name);
  if (found == set->second.pending.end()) return std::nullopt;
  Pending& pending = found->second;
  if (pending.complete || pending.absent != 1 || pending.seen.back() || !HasCargo(pending)) {
    return std::nullopt;
  }
  pending.offered = true;
  Ready offer{.claims = pending.ready.claims,
              .cargo = Consolidate(pending.cargoes, request.signature)};
  pending.cargoes.front() = offer.cargo;
  return offer;
}

absl::Status Merger::Join(int source, std::vector<Ready>& complete) {
  if (joined_[source]) return absl::InternalError("a second join");
  joined_[source] = true;
  ++joined_count_;
  const auto first = std::ssize(complete);
  for (auto& [name, pending] : sets_.at(kGlobalSet).pending) {
    if (!pending.complete) CompleteIfDue(pending, complete);
  }
  // Sorted, because the hash table's order differs from run to run.
  std::sort(complete.begin() + first, complete.end(),
            [](const Ready& a, const Ready& b) { return a.request().name < b.request().name; });
  return absl::OkStatus();
}

void Merger::EndJoin() {
  joined_.assign(sources_.size(), false);
  joined_count_ = 0;
}

const Merger::Pending* Merger::Find(int id, const std::string& name) const {
  const auto set = sets_.find(id);
  if (set == sets_.end()) return nullptr;
  const auto found = set->second.pending.find(name);
  return found == set->second.pending.end() ? nullptr : &found->second;
}

std::optional<Merger::Pending> Merger::Forget(int set, const std::string& name) {
  auto node = sets_.at(set).pending.extract(name);
  if (!node) return std::nullopt;
  return std::move(node.mapped());
}

void Merger::ForgetAll() {
  for (auto& [id, set] : sets_) set.pending.clear();
  EndJoin();
}

std::vector<Stall> Merger::Stalls(int64_t tick, int64_t age) const {
  std::vector<Stall> stalls;
  for (const auto& [id, set] : sets_) {
    for (const auto& [name, pending] : set.pending) {
      if (pending.complete || tick - pending.since < age) continue;
      Stall& stall = stalls.emplace_back(
          Stall{id, name, {}, pending.request->signature.needs_every_rank, tick - pending.since});
      for (const Claim& claim : pending.ready.claims) stall.ranks |= claim.ranks;
    }
  }
  return stalls;
}

}  // namespace hvd
