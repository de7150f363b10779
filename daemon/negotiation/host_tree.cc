#include "daemon/negotiation/host_tree.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_cat.h"

namespace hvd {

HostTree::HostTree(const Generation& generation) {
  for (const Host& host : generation.hosts) {
    host_of_rank_.resize(std::max(size(), host.ranks.back() + 1));
    for (const int rank : host.ranks) host_of_rank_[rank] = host_count();
    names_.push_back(host.name);
    ranks_.push_back(RankSet::Of(host.ranks));
  }
}

std::vector<HostTree::Branch> HostTree::Split(Branch branch) {
  const int first = branch.host + 1;
  const int below = branch.end - first;
  const int parts = std::min(below, kFanOut);
  std::vector<Branch> children;
  children.reserve(parts);
  for (int part = 0; part < parts; ++part) {
    children.push_back({first + below * part / parts, first + below * (part + 1) / parts});
  }
  return children;
}

std::pair<int, HostTree::Branch> HostTree::Find(int host) const {
  int parent = -1;
  Branch branch{0, host_count()};
  while (branch.host != host) {
    parent = branch.host;
    const std::vector<Branch> children = Split(branch);
    branch = *std::ranges::upper_bound(children, host, {}, &Branch::end);
  }
  return {parent, branch};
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
