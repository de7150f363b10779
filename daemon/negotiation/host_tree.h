#ifndef HVD_DAEMON_NEGOTIATION_HOST_TREE_H_
#define HVD_DAEMON_NEGOTIATION_HOST_TREE_H_

#include <string>
#include <vector>

#include "daemon/negotiation/rank_set.h"
#include "proto/failure.h"
#include "rendezvous/generation.h"

namespace hvd {

// Who is where in a generation, and the tree that its agents form. Host 0 is the root, and the
// hosts of a subtree are consecutive.
class HostTree {
 public:
  static constexpr int kFanOut = 8;

  struct Branch {
    int host = 0;
    int end = 0;  // The host after its subtree.
  };

  explicit HostTree(const Generation& generation);

  int size() const { return static_cast<int>(host_of_rank_.size()); }
  int host_count() const { return static_cast<int>(names_.size()); }
  const std::vector<int>& host_of_rank() const { return host_of_rank_; }
  const std::vector<std::string>& names() const { return names_; }
  const RankSet& ranks_of(int host) const { return ranks_[host]; }

  int ParentOf(int host) const { return Find(host).first; }  // -1 for the root.
  std::vector<Branch> ChildrenOf(int host) const { return Split(Find(host).second); }
  RankSet RanksUnder(Branch branch) const;

  // Such as "rank 2 on host b" or "ranks 0-3 on 2 hosts". They must be ranks of this generation.
  std::string Describe(const RankSet& ranks) const;
  Suspect RankAsSuspect(int rank) const { return {names_[host_of_rank_[rank]], rank}; }
  Suspect HostAsSuspect(int host) const { return {names_[host]}; }

 private:
  static std::vector<Branch> Split(Branch branch);
  std::pair<int, Branch> Find(int host) const;

  std::vector<std::string> names_;
  std::vector<RankSet> ranks_;
  std::vector<int> host_of_rank_;
};

}  // namespace hvd

#endif  // HVD_DAEMON_NEGOTIATION_HOST_TREE_H_
