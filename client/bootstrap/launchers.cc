#include "client/bootstrap/launchers.h"

#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "client/bootstrap/hydra.h"
#include "client/bootstrap/node_lists.h"
#include "client/bootstrap/pmix.h"
#include "platform/routes.h"
#include "platform/settings.h"
#include "platform/status_macros.h"
#include "proto/limits.h"

namespace hvd {
namespace {

bool IsSet(const char* name) { return !Setting(name).empty(); }

absl::StatusOr<Launch> Place(const char* rank, const char* size, const char* local_size) {
  Launch launch;
  HVD_ASSIGN_OR_RETURN(launch.size, NumberSetting(size, 1, kMaxRanks));
  HVD_ASSIGN_OR_RETURN(launch.rank, NumberSetting(rank, 0, launch.size - 1));
  launch.one_machine = NumberSetting(local_size, 1, INT_MAX).value_or(1) == launch.size;
  return launch;
}

absl::StatusOr<Launch> FromTorchrun() {
  HVD_ASSIGN_OR_RETURN(Launch launch, Place("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"));
  if (!IsSet("MASTER_ADDR")) return launch;
  launch.meeting_places = {Setting("MASTER_ADDR")};
  launch.job = absl::StrCat("torchrun.", Setting("MASTER_ADDR"), ":", Setting("MASTER_PORT"));
  return launch;
}

// The ranks meet on the machine of the first to get here, which also draws the token.
void MeetThroughPmix(const Pmix& pmix, Launch& launch) {
  const std::vector<std::string> agreed = absl::StrSplit(
      pmix.Agree(absl::StrCat(DrawSecret(), ",", absl::StrJoin(OutwardAddresses(), ",")))
          .value_or(""),
      ',', absl::SkipEmpty());
  launch.rank_zero_serves = agreed.size() < 2;
  if (launch.rank_zero_serves) {
    if (std::string host = pmix.HostOfRankZero(); !host.empty()) launch.meeting_places = {host};
    return;
  }
  launch.token = agreed[0];
  launch.meeting_places.assign(agreed.begin() + 1, agreed.end());
  // Other machines may have one of its addresses too, such as that of Docker's bridge.
  if (!std::ranges::all_of(launch.meeting_places, IsThisMachine)) {
    std::erase_if(launch.meeting_places, IsThisMachine);
  }
}

// Rank 0's machine, for a rank of Open MPI 4 that is not on mpirun's. Empty for the others.
std::string NodeAfterMpiruns() {
  // mpirun leaves out a list that is longer than 1,024 characters.
  if (IsSet("OMPI_MCA_orte_node_regex")) {
    return SecondOpenMpiNode(Setting("OMPI_MCA_orte_node_regex"));
  }
  if (Setting("OMPI_MCA_orte_local_daemon_uri") == Setting("OMPI_MCA_orte_hnp_uri")) return "";
  const std::unique_ptr<Pmix> pmix = Pmix::Connect();
  return pmix ? pmix->HostOfRankZero() : "";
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
    const std::string addresses = uri.second.substr(0, uri.second.find(':'));
    launch.meeting_places = absl::StrSplit(addresses, ',');
    absl::StrAppend(&launch.job, ".", launch.meeting_places[0]);
  } else if (const size_t start = name.find('-') + 1, end = name.rfind('-');
             start > 0 && end > start) {
    launch.meeting_places = {name.substr(start, end - start)};  // "prterun-HOST-PID@1"
  }
  launch.rank_zero_serves = true;
  if (launch.one_machine) return launch;
  // Rank 0 is on mpirun's machine if any rank is, and otherwise on the next. Other machines must
  // skip any address of mpirun's that they have themselves, such as that of Docker's bridge.
  if (const std::string next = NodeAfterMpiruns(); !next.empty()) {
    std::erase_if(launch.meeting_places, IsThisMachine);
    launch.meeting_places.push_back(next);
  } else if (const auto pmix = uri.second.empty() ? Pmix::Connect() : nullptr) {
    MeetThroughPmix(*pmix, launch);
  }
  return launch;
}

absl::StatusOr<Launch> FromHydra() {
  HVD_ASSIGN_OR_RETURN(Launch launch, Place("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"));
  if (launch.one_machine) {
    if (const auto proxy = HydraProxy()) launch.job = NameAfterProcess("mpirun", *proxy);
    return launch;
  }
  const std::string own_name = Setting("MPIR_CVAR_CH3_INTERFACE_HOSTNAME", MachineName());
  const std::vector<std::string> agreed = absl::StrSplit(
      AgreeThroughHydra(absl::StrCat(own_name, ",", DrawSecret().substr(0, 16), ",", DrawSecret()))
          .value_or(""),
      ',');
  if (agreed.size() != 3) return launch;
  launch.meeting_places = {agreed[0]};
  launch.job = "mpirun." + agreed[1];
  launch.token = agreed[2];
  return launch;
}

absl::StatusOr<Launch> FromSrun() {
  HVD_ASSIGN_OR_RETURN(Launch launch, Place("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", ""));
  launch.one_machine = Setting("SLURM_STEP_NUM_NODES") == "1";
  launch.job = absl::StrCat("slurm.", Setting("SLURM_JOB_ID"), ".", Setting("SLURM_STEP_ID"));
  launch.host = Setting("SLURMD_NODENAME");
  launch.meeting_places = {FirstSlurmNode(Setting("SLURM_STEP_NODELIST"))};
  return launch;
}

// After `srun --pty bash`, a command is one process, though the step has more tasks. The task is
// then a shell with no script, which gives each command a process group of its own.
bool IsTypedIntoSrunShell() {
  if (!IsSet("SLURM_PTY_PORT") || Setting("SLURM_PROCID") != "0") return false;
  const pid_t task = NumberSetting("SLURM_TASK_PID", 1, INT_MAX).value_or(0);
  if (task == 0) return true;
  const std::vector<std::string> words = absl::StrSplit(
      ReadFile(absl::StrCat("/proc/", task, "/cmdline")).value_or(""), '\0', absl::SkipEmpty());
  const auto is_flag = [](const std::string& word) { return word.starts_with('-'); };
  return !words.empty() && std::all_of(words.begin() + 1, words.end(), is_flag) &&
         getpgid(task) != getpgrp();
}

// An MPI_Init() without a launcher makes itself a job of one, and sets PMIX_RANK.
bool WasStartedWith(const char* name) {
  const std::string at_start = ReadFile("/proc/self/environ").value_or("");
  return absl::StrContains('\0' + at_start, absl::StrCat(std::string(1, '\0'), name, "="));
}

// A launcher that is known by its variables alone.
struct OtherLauncher {
  const char* rank;
  const char* size;
  const char* local_size;
  const char* job;
};
// horovod/common/launchers.py has the same list.
constexpr std::array<OtherLauncher, 7> kOtherLaunchers = {{
    {"PALS_RANKID", "PMI_SIZE", "PALS_LOCAL_SIZE", "PALS_APID"},
    {"MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_SIZE", ""},
    {"JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE", "JSM_NAMESPACE_LOCAL_SIZE", "PMIX_NAMESPACE"},
    {"FLUX_TASK_RANK", "FLUX_JOB_SIZE", "", "FLUX_JOB_ID"},
    {"PMIX_RANK", "", "", "PMIX_NAMESPACE"},
    {"ALPS_APP_PE", "", "", ""},
    {"PMI_ID", "", "", ""},
}};

absl::StatusOr<Launch> FromOther(const OtherLauncher& launcher) {
  Launch launch;
  const std::unique_ptr<Pmix> pmix = Pmix::Connect();
  if (IsSet(launcher.size)) {
    HVD_ASSIGN_OR_RETURN(launch, Place(launcher.rank, launcher.size, launcher.local_size));
  } else if (launch.size = pmix ? pmix->JobSize() : 0; launch.size > 0) {
    HVD_ASSIGN_OR_RETURN(launch.rank, NumberSetting(launcher.rank, 0, launch.size - 1));
    launch.one_machine = pmix->LocalSize() == launch.size;
  } else {
    return absl::InvalidArgumentError(absl::StrCat(
        launcher.rank, " shows that a launcher has started this process, but it does not say how ",
        "many ranks there are. Set HOROVOD_SIZE, and HOROVOD_RANK=$", launcher.rank,
        " in each rank; for a process on its own, HOROVOD_RANK=0 HOROVOD_SIZE=1"));
  }
  if (IsSet(launcher.job)) launch.job = "mpiexec." + Setting(launcher.job);
  if (launch.one_machine) return launch;
  if (pmix) MeetThroughPmix(*pmix, launch);
  if (const std::string nodes = ReadFile(Setting("PBS_NODEFILE")).value_or("");
      launch.meeting_places.empty() && !nodes.empty()) {
    launch.meeting_places = {nodes.substr(0, nodes.find('\n'))};
    launch.rank_zero_serves = false;
  }
  return launch;
}

absl::StatusOr<Launch> FromSchedulerOrMpi() {
  if (IsSet("OMPI_COMM_WORLD_RANK")) return FromOpenMpi();
  // A batch script has SLURM_PROCID too, but is no step. `srun --mpi=pmi2` also sets PMI_RANK.
  const bool in_step = IsSet("SLURM_STEP_NUM_TASKS");
  if (IsSet("PMI_RANK") && IsSet("MPI_LOCALNRANKS")) return FromHydra();
  for (const OtherLauncher& launcher : kOtherLaunchers) {
    // Slurm's plug-ins for PMIx and for Cray set some of these, and srun is still the launcher.
    const bool is_within_step =
        IsSet(launcher.local_size) ||
        (IsSet(launcher.size) && Setting(launcher.size) != Setting("SLURM_STEP_NUM_TASKS"));
    const bool is_own = Setting(launcher.rank) == "0" && !WasStartedWith(launcher.rank);
    if (IsSet(launcher.rank) && !is_own && (!in_step || is_within_step)) return FromOther(launcher);
  }
  if (in_step) return IsTypedIntoSrunShell() ? Launch{} : FromSrun();
  return IsSet("PMI_RANK") ? FromHydra() : Launch{};
}

}  // namespace

// Containers may share a network namespace, and so socket names, while their pids repeat.
std::string NameAfterProcess(const char* kind, pid_t pid) {
  struct stat pid_namespace {};
  stat("/proc/self/ns/pid", &pid_namespace);
  return absl::StrCat(kind, ".", pid_namespace.st_ino, ".", pid);
}

std::string DrawSecret() {
  std::string bytes(32, '\0');
  if (TEMP_FAILURE_RETRY(getrandom(bytes.data(), bytes.size(), 0)) != bytes.size()) std::abort();
  return absl::BytesToHexString(bytes);
}

// One launcher may start another, as srun starts torchrun. The innermost kinds are tried first.
absl::StatusOr<Launch> DetectLaunch() {
  if (IsSet("HOROVOD_RANK") || IsSet("HOROVOD_SIZE")) {
    return Place("HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_SIZE");
  }
  const bool has_rank = IsSet("RANK") && IsSet("WORLD_SIZE");
  // Images and Kubernetes's operators set a size of 1 for a whole container, whatever runs in it.
  const bool is_default = Setting("WORLD_SIZE") == "1" && !IsSet("TORCHELASTIC_RUN_ID");
  if (has_rank && IsSet("MASTER_ADDR") && !is_default) return FromTorchrun();
  HVD_ASSIGN_OR_RETURN(Launch launch, FromSchedulerOrMpi());
  return has_rank && launch.size == 1 ? FromTorchrun() : launch;
}

}  // namespace hvd
