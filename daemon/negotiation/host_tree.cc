#include "daemon/negotiation/host_tree.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_cat.h"
#include "rendezvous/name_keys.h"

namespace hvd {

HostTree::HostTree(const Generation& generation) {
  for (const Host& host : generation.hosts) {
    host_of_rank_.resize(std::max(size(), host.ranks.back() + 1));
    for (const int rank : host.ranks) host_of_rank_[rank] = host_count();
    known_.push_back(!host.name.empty());
    names_.push_back(known_.back() ? host.name : NameByNumber(host_count()));
    ranks_.push_back(RankSet::Of(host.ranks));
  }
}

RankSet HostTree::RanksUnder(Branch branch) const {
  RankSet ranks;
  for (int host = branch.host; host < branch.end; ++host) ranks |= ranks_[host];
  return ranks;
}

std::string HostTree::Describe(const RankSet& ranks) const {
  std::set<int> hosts;
  for (const int rank : ranks.List()) hosts.insert(host_of_rank_[rank]);
  if (hosts.size() == 1) return absl::StrCat(ranks.Describe(), " on host ", names_[*hosts.begin()]);
  return absl::StrCat(ranks.Describe(), " on ", hosts.size(), " hosts");
}

}  // namespace hvd
