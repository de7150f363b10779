#include "launcher/job/placement.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace hvd::launcher {

std::map<int64_t, Placement> Place(const std::map<int64_t, Slot>& slots) {
  struct Host {
    int size = 0;
    std::vector<std::string> gpus;
  };
  struct Position {
    int local_rank, cross_rank;
  };
  std::map<std::string, Host> hosts;
  std::map<int, int> cross_sizes;  // By local rank.
  std::vector<Position> positions;
  positions.reserve(slots.size());
  for (const auto& [worker, slot] : slots) {
    Host& host = hosts[slot.host];
    const int local_rank = host.size++;
    positions.push_back({local_rank, cross_sizes[local_rank]++});
    for (const std::string& gpu : slot.gpus) {
      if (std::ranges::count(host.gpus, gpu) == 0) host.gpus.push_back(gpu);
    }
  }

  std::map<int64_t, Placement> placements;
  for (const auto& [worker, slot] : slots) {
    const int rank = static_cast<int>(placements.size());
    const auto [local_rank, cross_rank] = positions[rank];
    const Host& host = hosts[slot.host];
    Variables variables = {{"HVD_WORKER_ID", absl::StrCat(worker)},
                           {"HOROVOD_HOSTNAME", slot.host},
                           {"HOROVOD_RANK", absl::StrCat(rank)},
                           {"HOROVOD_SIZE", absl::StrCat(slots.size())},
                           {"HOROVOD_LOCAL_RANK", absl::StrCat(local_rank)},
                           {"HOROVOD_LOCAL_SIZE", absl::StrCat(host.size)},
                           {"HOROVOD_CROSS_RANK", absl::StrCat(cross_rank)},
                           {"HOROVOD_CROSS_SIZE", absl::StrCat(cross_sizes[local_rank])}};
    // Programs pick their GPU by local rank, so each must see all of the job's GPUs on its host.
    if (!host.gpus.empty()) variables["CUDA_VISIBLE_DEVICES"] = absl::StrJoin(host.gpus, ",");
    placements[worker] = {rank, std::move(variables)};
  }
  return placements;
}

}  // namespace hvd::launcher
