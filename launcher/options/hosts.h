// Lists of hosts, as people and schedulers write them.
#ifndef HVD_LAUNCHER_OPTIONS_HOSTS_H_
#define HVD_LAUNCHER_OPTIONS_HOSTS_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "proto/limits.h"
#include "rendezvous/generation.h"

namespace hvd::launcher {

struct HostSlots {
  std::string name;
  int slots = 0;
  bool operator==(const HostSlots&) const = default;
};
// In order of first mention, each name once.
using HostList = std::vector<HostSlots>;

int64_t CountSlots(const HostList& hosts);

// One entry on each line, or with commas between. `#` starts a comment, and names may have
// Slurm's ranges. Repeats add up, unless `add_repeats` is off. Errors name the line.
absl::StatusOr<HostList> ParseHosts(absl::string_view text, int default_slots = 1,
                                    bool add_repeats = true);

// The hosts of the Slurm or LSF allocation that this process is in. Empty outside one.
absl::StatusOr<HostList> AllocatedHosts(const Variables& environment);

}  // namespace hvd::launcher

#endif  // HVD_LAUNCHER_OPTIONS_HOSTS_H_
