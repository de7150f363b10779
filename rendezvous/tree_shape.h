// Which agents of a generation connect to each other. The rendezvous tells each agent of these
// alone, so a change here is a change of the RPCs.
#ifndef HVD_RENDEZVOUS_TREE_SHAPE_H_
#define HVD_RENDEZVOUS_TREE_SHAPE_H_

#include <algorithm>
#include <vector>

namespace hvd {

inline constexpr int kTreeFanOut = 8;

// Host 0 is the root, and the hosts of a subtree are consecutive.
struct TreeBranch {
  int host = 0;
  int end = 0;  // The host after its subtree.
};

inline std::vector<TreeBranch> ChildBranches(TreeBranch branch) {
  const int first = branch.host + 1;
  const int below = branch.end - first;
  const int parts = std::min(below, kTreeFanOut);
  std::vector<TreeBranch> children;
  children.reserve(parts);
  for (int part = 0; part < parts; ++part) {
    children.push_back({first + below * part / parts, first + below * (part + 1) / parts});
  }
  return children;
}

struct TreePlace {
  int parent = -1;  // None for the root.
  TreeBranch branch;
};

inline TreePlace PlaceInTree(int host, int host_count) {
  TreePlace place{.branch = {0, host_count}};
  while (place.branch.host != host) {
    const std::vector<TreeBranch> children = ChildBranches(place.branch);
    place = {place.branch.host, *std::ranges::upper_bound(children, host, {}, &TreeBranch::end)};
  }
  return place;
}

// The next two hosts, to which `host` makes trial connections. See daemon/tree/probes.h.
inline std::vector<int> ProbedHosts(int host, int host_count) {
  std::vector<int> hosts;
  for (int distance = 1; distance <= 2 && distance < host_count; ++distance) {
    hosts.push_back((host + distance) % host_count);
  }
  return hosts;
}

}  // namespace hvd

#endif  // HVD_RENDEZVOUS_TREE_SHAPE_H_
