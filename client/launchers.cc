#include "client/launchers.h"

#include <unistd.h>

#include <algorithm>
#include <climits>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "platform/settings.h"
#include "platform/status_macros.h"

namespace hvd {
namespace {

bool IsSet(const char* name) { return !Setting(name).empty(); }

std::string Before(absl::string_view text, const char* letters) {
  return std::string(text.substr(0, text.find_first_of(letters)));
}

absl::StatusOr<Launch> Place(const char* rank, const char* size, const char* local_size) {
  Launch launch;
  HVD_ASSIGN_OR_RETURN(launch.size, NumberSetting(size, 1, INT_MAX));
  HVD_ASSIGN_OR_RETURN(launch.rank, NumberSetting(rank, 0, launch.size - 1));
  launch.one_machine = NumberSetting(local_size, 1, INT_MAX).value_or(1) == launch.size;
  return launch;
}

absl::StatusOr<Launch> FromTorchrun() {
  HVD_ASSIGN_OR_RETURN(Launch launch, Place("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"));
  launch.first_machine = {Setting("MASTER_ADDR")};
  launch.job = absl::StrCat("torchrun.", Setting("MASTER_ADDR"), ":", Setting("MASTER_PORT"));
  return launch;
}

absl::StatusOr<Launch> FromOpenMpi() {
  HVD_ASSIGN_OR_RETURN(Launch launch, Place("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
                                            "OMPI_COMM_WORLD_LOCAL_SIZE"));
  launch.token = Setting("OMPI_MCA_orte_precondition_transports");  // Random, for each job.
  const std::string name = Setting("PMIX_NAMESPACE", Setting("OMPI_MCA_ess_base_jobid"));
  launch.job = name.empty() ? "" : "mpirun." + name;
  // Up to version 4, mpirun is at "123.0;tcp://10.0.0.1,10.1.0.1:4567".
  const std::pair<std::string, std::string> uri =
      absl::StrSplit(Setting("OMPI_MCA_orte_hnp_uri"), absl::MaxSplits("tcp://", 1));
  if (!uri.second.empty()) {
    launch.first_machine = absl::StrSplit(Before(uri.second, ":"), ',');
    absl::StrAppend(&launch.job, ".", launch.first_machine[0]);
  } else if (const size_t start = name.find('-') + 1, end = name.rfind('-');
             start > 0 && end > start) {
    launch.first_machine = {name.substr(start, end - start)};  // "prterun-HOST-PID@1"
  }
  return launch;
}

// Hydra tells its ranks nothing that sets jobs apart, but its proxy above them knows where mpirun
// listens. The PMI socket is left alone, for the program may use MPI too.
std::string FindHydraControlPort() {
  for (int pid = getppid(); pid > 1;) {
    const std::string folder = absl::StrCat("/proc/", pid);
    const std::vector<std::string> words =
        absl::StrSplit(ReadFile(folder + "/cmdline").value_or(""), '\0');
    const auto flag = std::ranges::find(words, "--control-port");
    if (absl::EndsWith(words[0], "hydra_pmi_proxy") && words.end() - flag > 1) return flag[1];
    const std::pair<std::string, std::string> status =
        absl::StrSplit(ReadFile(folder + "/status").value_or(""), "\nPPid:");
    if (!absl::SimpleAtoi(Before(status.second, "\n"), &pid)) break;
  }
  return "";
}

absl::StatusOr<Launch> FromHydra() {
  HVD_ASSIGN_OR_RETURN(Launch launch, Place("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"));
  if (const std::string control = FindHydraControlPort(); !control.empty()) {
    launch.job = "mpirun." + control;
    launch.first_machine = {control.substr(0, control.rfind(':'))};
  }
  return launch;
}

// Of "rack[1-2]n[08,15],gpu3", it is "rack1n08".
std::string FirstSlurmNode(absl::string_view list) {
  std::string name = Before(list, "[,");
  while (list.remove_prefix(Before(list, "[,").size()), absl::ConsumePrefix(&list, "[")) {
    name += Before(list, "-,]");
    list.remove_prefix(std::min(Before(list, "]").size() + 1, list.size()));
    name += Before(list, "[,");
  }
  return name;
}

absl::StatusOr<Launch> FromSrun() {
  HVD_ASSIGN_OR_RETURN(Launch launch, Place("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", ""));
  launch.one_machine = Setting("SLURM_STEP_NUM_NODES") == "1";
  launch.job = absl::StrCat("slurm.", Setting("SLURM_JOB_ID"), ".", Setting("SLURM_STEP_ID"));
  launch.host = Setting("SLURMD_NODENAME");
  launch.first_machine = {FirstSlurmNode(Setting("SLURM_STEP_NODELIST"))};
  return launch;
}

}  // namespace

// The innermost first, since launchers are started by each other.
absl::StatusOr<Launch> DetectLaunch() {
  if (IsSet("HOROVOD_RANK") || IsSet("HOROVOD_SIZE")) {
    return Place("HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_SIZE");
  }
  if (IsSet("RANK") && IsSet("WORLD_SIZE") && IsSet("MASTER_ADDR")) return FromTorchrun();
  if (IsSet("OMPI_COMM_WORLD_RANK")) return FromOpenMpi();
  // A batch script has SLURM_PROCID too, but is no step. `srun --mpi=pmi2` also sets PMI_RANK.
  const bool in_step = IsSet("SLURM_STEP_NUM_TASKS");
  if (IsSet("PMI_RANK") && (IsSet("MPI_LOCALNRANKS") || !in_step)) return FromHydra();
  if (in_step) return FromSrun();
  return Launch{};
}

}  // namespace hvd
