#include "launcher/options/allocation.h"

#include <algorithm>
#include <array>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "launcher/system/child.h"
#include "launcher/system/environment.h"
#include "platform/status_macros.h"

namespace hvd::launcher {
namespace {

constexpr int kFewestCoresOfWholeNode = 8;
constexpr auto kGpuQueryTimeout = std::chrono::seconds(30);

bool IsSlurm(const Variables& environment) {
  return !Lookup(environment, "SLURM_JOB_NODELIST").empty();
}

// Otherwise the scheduler's slots are processors, which say nothing of where ranks belong.
bool CountsTasks(const Variables& environment) {
  return IsSlurm(environment) &&
         (environment.contains("SLURM_NTASKS") || environment.contains("SLURM_NTASKS_PER_NODE"));
}

// Large LSF clusters run the batch script on one core of a node that is not for computing.
bool StartsWithLaunchNode(const HostList& hosts, const Variables& environment, int ranks) {
  if (IsSlurm(environment) || hosts.size() < 2 || hosts[0].slots != 1) return false;
  if (environment.contains("CSM_ALLOCATION_ID")) return true;
  const auto is_whole = [&](const HostSlots& host) {
    return host.slots == hosts[1].slots && host.slots >= kFewestCoresOfWholeNode;
  };
  const bool is_so_named =
      std::ranges::any_of(std::array{"batch", "launch", "login"},
                          [&](auto word) { return hosts[0].name.starts_with(word); });
  return ranks < CountSlots(hosts) &&
         (is_so_named ||
          (hosts.size() > 2 && std::all_of(hosts.begin() + 1, hosts.end(), is_whole)));
}

// What the job has on each node, or 0 if the variables do not say.
int GpusInVariables(const Variables& environment) {
  int count = 0;
  for (const char* name : {"SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_NODE"}) {
    const std::string value = Lookup(environment, name);  // Such as "a100:4".
    if (absl::SimpleAtoi(value.substr(value.rfind(':') + 1), &count)) return count;
  }
  if (IsSlurm(environment)) return 0;
  const std::vector<std::string> visible =
      absl::StrSplit(Lookup(environment, "CUDA_VISIBLE_DEVICES"), ',', absl::SkipEmpty());
  return static_cast<int>(visible.size());
}

absl::StatusOr<int> GpusOnHost(const std::string& host, const Variables& environment) {
  const absl::StatusOr<std::string> listing =
      Errand({"ssh", "-T", "-o", "BatchMode=yes", "-o", "StrictHostKeyChecking=no", host,
              "nvidia-smi -L || true"},
             environment, kGpuQueryTimeout)
          .Wait();
  if (!listing.ok()) {
    return absl::UnavailableError(absl::StrCat("can't count the GPUs of ", host, " through ssh (",
                                               listing.status().message(),
                                               "); give -np, or for an elastic job --max-np"));
  }
  const std::vector<std::string> lines = absl::StrSplit(*listing, '\n');
  return std::ranges::count_if(lines, [](const auto& it) { return absl::StartsWith(it, "GPU "); });
}

}  // namespace

HostList Spread(const HostList& hosts, int ranks) {
  ranks = std::min(ranks, kMaxRanks + 1);  // The caller refuses that many.
  const bool fits = ranks <= CountSlots(hosts);
  HostList spread = hosts;
  for (HostSlots& host : spread) host.slots = 0;
  while (ranks > 0) {
    for (size_t i = 0; i < hosts.size() && ranks > 0; ++i) {
      if (fits && spread[i].slots == hosts[i].slots) continue;
      ++spread[i].slots;
      --ranks;
    }
  }
  std::erase_if(spread, [](const HostSlots& host) { return host.slots == 0; });
  return spread;
}

absl::StatusOr<HostList> HostsInAllocation(const Variables& environment, int ranks,
                                           std::vector<std::string>& notes) {
  HVD_ASSIGN_OR_RETURN(HostList hosts, AllocatedHosts(environment));
  if (hosts.empty() || (CountsTasks(environment) && ranks <= CountSlots(hosts))) return hosts;
  int gpus = 0;
  if (StartsWithLaunchNode(hosts, environment, ranks)) {
    notes.push_back(absl::StrCat("leaving out ", hosts[0].name, ", as LSF's launch node"));
    hosts.erase(hosts.begin());
    if (ranks == 0) {
      HVD_ASSIGN_OR_RETURN(gpus, GpusOnHost(hosts[0].name, environment));
    }
  } else {
    gpus = GpusInVariables(environment);
  }
  if (gpus > 0) {
    for (HostSlots& host : hosts) host.slots = std::min(host.slots, gpus);
  }
  return ranks == 0 ? hosts : Spread(hosts, ranks);
}

}  // namespace hvd::launcher
