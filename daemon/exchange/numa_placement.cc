#include "daemon/exchange/numa_placement.h"

#include <hwloc.h>
#include <hwloc/linux.h>

#include <memory>
#include <utility>

namespace hvd {
namespace {

using Bitmap = std::unique_ptr<hwloc_bitmap_s, decltype(&hwloc_bitmap_free)>;

Bitmap Empty() { return {hwloc_bitmap_alloc(), hwloc_bitmap_free}; }

Bitmap NodesOf(hwloc_topology_t topology, std::span<const pid_t> processes) {
  const Bitmap all = Empty();
  for (const pid_t pid : processes) {
    const Bitmap cpus = Empty();
    hwloc_get_proc_cpubind(topology, pid, cpus.get(), HWLOC_CPUBIND_THREAD);
    hwloc_bitmap_or(all.get(), all.get(), cpus.get());
  }
  Bitmap nodes = Empty();
  hwloc_cpuset_to_nodeset(topology, all.get(), nodes.get());
  return nodes;
}

// Returns whether this thread now has fewer processors.
bool Narrow(hwloc_topology_t topology, const Bitmap& wanted) {
  const Bitmap cpus = Empty();
  hwloc_get_cpubind(topology, cpus.get(), HWLOC_CPUBIND_THREAD);
  if (hwloc_bitmap_isincluded(cpus.get(), wanted.get())) return false;
  hwloc_bitmap_and(cpus.get(), cpus.get(), wanted.get());
  return !hwloc_bitmap_iszero(cpus.get()) &&
         hwloc_set_cpubind(topology, cpus.get(), HWLOC_CPUBIND_THREAD) == 0;
}

}  // namespace

NumaPlacement::NumaPlacement() {
  if (hwloc_topology_init(&topology_) != 0) return;
  // Otherwise hwloc visits every processor, also those that belong to other jobs.
  hwloc_topology_set_flags(topology_, HWLOC_TOPOLOGY_FLAG_DONT_CHANGE_BINDING);
  if (hwloc_topology_load(topology_) != 0 ||
      hwloc_get_nbobjs_by_type(topology_, HWLOC_OBJ_NUMANODE) < 2) {
    hwloc_topology_destroy(std::exchange(topology_, nullptr));
  }
}

NumaPlacement::~NumaPlacement() {
  if (topology_ != nullptr) hwloc_topology_destroy(topology_);
}

void NumaPlacement::PlaceThread(const std::string& device, std::span<const pid_t> ranks) const {
  if (topology_ == nullptr) return;
  const Bitmap cpus = Empty();
  hwloc_linux_read_path_as_cpumask((device + "/local_cpus").c_str(), cpus.get());
  if (Narrow(topology_, cpus)) return;
  hwloc_cpuset_from_nodeset(topology_, cpus.get(), NodesOf(topology_, ranks).get());
  Narrow(topology_, cpus);
}

void NumaPlacement::PlaceWindow(std::span<std::byte> memory, std::span<const pid_t> ranks) const {
  if (topology_ == nullptr) return;
  // Unlike a binding, interleaving takes memory from elsewhere when a node is full.
  hwloc_set_area_membind(topology_, memory.data(), memory.size(), NodesOf(topology_, ranks).get(),
                         HWLOC_MEMBIND_INTERLEAVE, HWLOC_MEMBIND_BYNODESET);
}

}  // namespace hvd
