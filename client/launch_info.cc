#include "client/launch_info.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstdlib>
#include <filesystem>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "platform/process.h"
#include "platform/status_macros.h"

namespace hvd {
namespace {

std::string Text(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

absl::StatusOr<std::string> Required(const char* name) {
  std::string value = Text(name);
  if (!value.empty()) return value;
  return absl::InvalidArgumentError(
      absl::StrCat("set ", name, ", or start the job with hvdrun, which sets it"));
}

absl::StatusOr<int> Number(const char* name, int lowest, int highest) {
  HVD_ASSIGN_OR_RETURN(const std::string text, Required(name));
  if (int value = 0; absl::SimpleAtoi(text, &value) && value >= lowest && value <= highest) {
    return value;
  }
  return absl::InvalidArgumentError(absl::StrCat(
      name, " is \"", text, "\", but must be a number from ", lowest, " to ", highest));
}

std::string MachineName() {
  std::array<char, HOST_NAME_MAX + 1> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

// Containers may share a network namespace, and so socket names, while their pids repeat.
std::string LoneJobId() {
  struct stat pid_namespace {};
  stat("/proc/self/ns/pid", &pid_namespace);
  return absl::StrCat("lone.", pid_namespace.st_ino, ".", getpid());
}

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

absl::Status ReadLauncher(Hello& hello) {
  if (Text("HOROVOD_SIZE").empty() && Text("HOROVOD_RANK").empty()) return absl::OkStatus();
  HVD_ASSIGN_OR_RETURN(hello.size, Number("HOROVOD_SIZE", 1, INT_MAX));
  HVD_ASSIGN_OR_RETURN(hello.worker, Text("HVD_WORKER_ID").empty()
                                         ? Number("HOROVOD_RANK", 0, hello.size - 1)
                                         : Number("HVD_WORKER_ID", 0, INT_MAX));
  if (hello.size == 1 && Text("HVD_JOB_ID").empty()) return absl::OkStatus();
  HVD_ASSIGN_OR_RETURN(hello.job, Required("HVD_JOB_ID"));
  HVD_ASSIGN_OR_RETURN(hello.token, Required("HVD_JOB_TOKEN"));
  HVD_ASSIGN_OR_RETURN(hello.rendezvous_host, Required("HOROVOD_GLOO_RENDEZVOUS_ADDR"));
  HVD_ASSIGN_OR_RETURN(hello.rendezvous_port, Number("HOROVOD_GLOO_RENDEZVOUS_PORT", 1, 65535));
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

}  // namespace

absl::StatusOr<Hello> HelloFromEnvironment(std::optional<std::span<const int32_t>> subset) {
  Hello hello;
  HVD_RETURN_IF_ERROR(ReadLauncher(hello));
  if (hello.job.empty()) hello.job = LoneJobId();
  hello.host = Text("HOROVOD_HOSTNAME");
  if (hello.host.empty()) hello.host = MachineName();
  if (subset) HVD_RETURN_IF_ERROR(Narrow(*subset, hello));
  hello.elastic = Text("HOROVOD_ELASTIC") == "1";
  hello.cpus = AllowedCpus();
  hello.variables = SettingsForAgent();
  return hello;
}

}  // namespace hvd
