// Keeps an agent's threads and windows on the NUMA nodes that use them. This is best effort: with
// one NUMA node, or where the system refuses, nothing changes.
#ifndef HVD_DAEMON_EXCHANGE_NUMA_PLACEMENT_H_
#define HVD_DAEMON_EXCHANGE_NUMA_PLACEMENT_H_

#include <sys/types.h>

#include <cstddef>
#include <span>
#include <string>

struct hwloc_topology;

namespace hvd {

// Thread-safe once it is built.
class NumaPlacement {
 public:
  NumaPlacement();
  NumaPlacement(const NumaPlacement&) = delete;
  NumaPlacement& operator=(const NumaPlacement&) = delete;
  ~NumaPlacement();

  // Narrows the processors of this thread, and of those that it starts, to the node of the network
  // card whose sysfs folder is `device`. If that would leave no processor or all of them, it
  // narrows them to the ranks' nodes instead.
  void PlaceThread(const std::string& device, std::span<const pid_t> ranks) const;
  // Spreads the untouched pages of `memory` evenly over the nodes on which the ranks may run.
  void PlaceWindow(std::span<std::byte> memory, std::span<const pid_t> ranks) const;

 private:
  hwloc_topology* topology_ = nullptr;  // Only with several nodes.
};

}  // namespace hvd

#endif  // HVD_DAEMON_EXCHANGE_NUMA_PLACEMENT_H_
