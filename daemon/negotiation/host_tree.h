#ifndef HVD_DAEMON_NEGOTIATION_HOST_TREE_H_
#define HVD_DAEMON_NEGOTIATION_HOST_TREE_H_

#include <string>
#include <vector>

#include "daemon/negotiation/rank_set.h"
#include "proto/failure.h"
#include "rendezvous/generation.h"
#include "rendezvous/tree_shape.h"

namespace hvd {

// Who is where in a generation, and the tree that its agents form.
class HostTree {
 public:
  using Branch = TreeBranch;

  explicit HostTree(const Generation& generation);

  int size() const { return static_cast<int>(host_of_rank_.size()); }
  int host_count() const { return static_cast<int>(names_.size()); }
  const std::vector<int>& host_of_rank() const { return host_of_rank_; }
  // The root knows all names. Another agent is sure to know only its own and its neighbours', and
  // has "number 7" for one that it lacks. PeerNames gets those.
  const std::vector<std::string>& names() const { return names_; }
  bool knows_name(int host) const { return known_[host]; }
  const RankSet& ranks_of(int host) const { return ranks_[host]; }

  int ParentOf(int host) const {
    return PlaceInTree(host, host_count()).parent;
  }  // -1 for the root.
  std::vector<Branch> ChildrenOf(int host) const {
    return ChildBranches(PlaceInTree(host, host_count()).branch);
  }
  RankSet RanksUnder(Branch branch) const;

  // Such as "rank 2 on host b" or "ranks 0-3 on 2 hosts". They must be ranks of this generation.
  std::string Describe(const RankSet& ranks) const;
  Suspect RankAsSuspect(int rank) const { return {names_[host_of_rank_[rank]], rank}; }
  Suspect HostAsSuspect(int host) const { return {names_[host]}; }

 private:
  std::vector<std::string> names_;
  std::vector<bool> known_;
  std::vector<RankSet> ranks_;
  std::vector<int> host_of_rank_;
};

}  // namespace hvd

#endif  // HVD_DAEMON_NEGOTIATION_HOST_TREE_H_
