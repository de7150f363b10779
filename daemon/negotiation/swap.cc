#include "daemon/negotiation/swap.h"

#include <vector>

#include "daemon/negotiation/rules.h"
#include "platform/status_macros.h"

namespace hvd {

Swap::Swap(const HostTree& tree) : halves_({tree.ranks_of(0), tree.ranks_of(1)}) {
  halves_.AddSet(kGlobalSet, RankSet::Range(0, tree.size()));
}

absl::StatusOr<std::optional<Batch>> Swap::Add(int host, Ready half) {
  const int set = half.request().set;
  if (!halves_.members(set) || !halves_.HasMember(0, set) || !halves_.HasMember(1, set)) {
    return std::nullopt;
  }
  std::vector<Ready> complete;
  HVD_RETURN_IF_ERROR(halves_.Add(host, std::move(half), 0, complete));
  if (complete.empty()) return std::nullopt;
  Ready& whole = complete.front();
  if (whole.cargo.empty() || !CheckClaims(whole, *halves_.members(set)).ok()) return std::nullopt;
  Claim& claim = whole.claims.front();
  return Batch{.items = {{std::move(claim.request), std::move(claim.rows)}},
               .cargo = std::move(whole.cargo)};
}

void Swap::Follow(const Entry& entry) {
  const auto forget = [&](const auto& named) { halves_.Forget(named.set, named.name); };
  Match(
      entry,
      [&](const Batch& batch) {
        for (const Item& item : batch.items) forget(*item.request);
      },
      [&](const Refusal& refusal) { forget(refusal); },
      [&](const Clash& clash) { forget(clash.refusal); },
      [&](const SetAdded& added) { halves_.AddSet(added.set, RankSet::Of(added.ranks)); },
      [&](const SetRemoved& removed) { halves_.RemoveSet(removed.set); },
      [&](const Closing&) { halves_.ForgetAll(); }, [](const auto&) {});
}

}  // namespace hvd
