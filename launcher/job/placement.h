// Gives workers their ranks. Every launcher places them here: hvdrun itself, and Ray and Spark
// through `hvdrun --place` and `hvdrun --steer`.
#ifndef HVD_LAUNCHER_JOB_PLACEMENT_H_
#define HVD_LAUNCHER_JOB_PLACEMENT_H_

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "rendezvous/generation.h"

namespace hvd::launcher {

// Where one worker runs.
struct Slot {
  std::string host;
  std::vector<std::string> gpus;  // Those that a scheduler has given this worker, if it does so.
};

struct Placement {
  int rank = 0;
  Variables variables;  // HOROVOD_RANK, HOROVOD_LOCAL_SIZE and so on.
};

// Both maps are by worker. Ranks follow the order of the workers' ids.
std::map<int64_t, Placement> Place(const std::map<int64_t, Slot>& slots);

}  // namespace hvd::launcher

#endif  // HVD_LAUNCHER_JOB_PLACEMENT_H_
