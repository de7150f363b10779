#include "client/bootstrap/launch_info.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstdlib>
#include <filesystem>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "client/bootstrap/launchers.h"
#include "client/bootstrap/meeting.h"
#include "client/bootstrap/patience.h"
#include "platform/local_socket.h"
#include "platform/process.h"
#include "platform/settings.h"
#include "platform/status_macros.h"

namespace hvd {
namespace {

std::vector<Variable> SettingsForAgent() {
  std::vector<Variable> variables;
  for (char** entry = environ; *entry; ++entry) {
    std::pair<std::string, std::string> pair = absl::StrSplit(*entry, absl::MaxSplits('=', 1));
    // The agent may have another working directory.
    const bool is_path = pair.first == "HOROVOD_AUTOTUNE_LOG" ||
                         (pair.first == "HOROVOD_TIMELINE" && pair.second != "DYNAMIC");
    if (std::error_code ignored; is_path)
      pair.second = std::filesystem::absolute(pair.second, ignored);
    const bool wanted = std::ranges::any_of(
        std::array{"HOROVOD_", "HVD_", "NCCL_", "CUDA_", "CCL_", "FI_"},
        [&](const char* prefix) { return absl::StartsWith(pair.first, prefix); });
    // Settings travel on to other hosts, and secrets must not.
    if (wanted && pair.first != "HVD_JOB_TOKEN" && pair.first != "HOROVOD_SECRET_KEY") {
      variables.push_back({pair.first, pair.second});
    }
  }
  return variables;
}

absl::Status FollowSupervisor(Hello& hello) {
  hello.job = Setting("HVD_JOB_ID");
  hello.token = Setting("HVD_JOB_TOKEN");
  hello.rendezvous_host = Setting("HOROVOD_GLOO_RENDEZVOUS_ADDR", "127.0.0.1");
  HVD_ASSIGN_OR_RETURN(hello.rendezvous_port,
                       NumberSetting("HOROVOD_GLOO_RENDEZVOUS_PORT", 1, UINT16_MAX));
  return absl::OkStatus();
}

absl::Status Narrow(std::span<const int32_t> subset, Hello& hello) {
  const std::set<int> distinct(subset.begin(), subset.end());
  const std::string listed = absl::StrJoin(subset, ",");
  if (distinct.size() != subset.size() || !distinct.contains(static_cast<int>(hello.worker)) ||
      *distinct.begin() < 0 || *distinct.rbegin() >= hello.size) {
    return absl::InvalidArgumentError(absl::StrCat("the ranks [", listed,
                                                   "] must be distinct, below ", hello.size,
                                                   ", and include this one, ", hello.worker));
  }
  if (subset.size() == hello.size && std::ranges::is_sorted(subset)) return absl::OkStatus();
  hello.subset = listed;
  hello.worker = std::ranges::find(subset, hello.worker) - subset.begin();
  hello.size = static_cast<int>(subset.size());
  return absl::OkStatus();
}

absl::Status CheckFitsOnePacket(const Hello& hello) {
  const size_t bytes = wire::Encode(hello).size();
  if (bytes <= kMaxPacketBytes) return absl::OkStatus();
  std::pair<size_t, std::string> largest(hello.subset.size(), "the list of ranks given to init()");
  for (const auto& [name, value] : hello.variables)
    largest = std::max(largest, {value.size(), name});
  return absl::InvalidArgumentError(
      absl::StrCat("the variables and ranks that init() sends to the agent take ", bytes,
                   " bytes; the limit is ", kMaxPacketBytes, ". The largest is ", largest.second,
                   ", with ", largest.first, " bytes"));
}

}  // namespace

absl::StatusOr<Hello> HelloFromEnvironment(std::optional<std::span<const int32_t>> subset,
                                           const std::function<bool()>& interrupted) {
  HVD_ASSIGN_OR_RETURN(const Launch launch, DetectLaunch());
  Hello hello;
  hello.worker = launch.rank;
  hello.size = launch.size;
  hello.host = Setting("HOROVOD_HOSTNAME", launch.host.empty() ? MachineName() : launch.host);
  if (IsSupervised()) {
    HVD_ASSIGN_OR_RETURN(hello.worker, NumberSetting("HVD_WORKER_ID", 0, INT_MAX));
  }
  if (subset) HVD_RETURN_IF_ERROR(Narrow(*subset, hello));
  hello.elastic = Setting("HOROVOD_ELASTIC") == "1";
  hello.cpus = AllowedCpus();
  hello.variables = SettingsForAgent();
  // Before any waiting. SendPacket() checks again, once the job's id and keys have been added.
  HVD_RETURN_IF_ERROR(CheckFitsOnePacket(hello));
  HVD_RETURN_IF_ERROR(IsSupervised() ? FollowSupervisor(hello)
                                     : ArrangeMeeting(launch, interrupted, hello));
  return hello;
}

}  // namespace hvd
