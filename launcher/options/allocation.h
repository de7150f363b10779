// How a job uses the Slurm or LSF allocation that hvdrun is in.
#ifndef HVD_LAUNCHER_OPTIONS_ALLOCATION_H_
#define HVD_LAUNCHER_OPTIONS_ALLOCATION_H_

#include "launcher/options/hosts.h"

namespace hvd::launcher {

// Empty outside an allocation. `ranks` is how many the job may have, or 0 for one in each slot.
absl::StatusOr<HostList> HostsInAllocation(const Variables& environment, int ranks,
                                           std::vector<std::string>& notes);

// As evenly as the slots allow, or evenly if they are too few: batch scripts often ask for one task
// on each node, with several GPUs.
HostList Spread(const HostList& hosts, int ranks);

}  // namespace hvd::launcher

#endif  // HVD_LAUNCHER_OPTIONS_ALLOCATION_H_
