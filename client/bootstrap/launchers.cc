#include "client/bootstrap/launchers.h"

#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <climits>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "client/bootstrap/hydra.h"
#include "client/bootstrap/node_lists.h"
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
  launch.meeting_places = {Setting("MASTER_ADDR")};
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
    const std::string addresses = uri.second.substr(0, uri.second.find(':'));
    launch.meeting_places = absl::StrSplit(addresses, ',');
    absl::StrAppend(&launch.job, ".", launch.meeting_places[0]);
  } else if (const size_t start = name.find('-') + 1, end = name.rfind('-');
             start > 0 && end > start) {
    launch.meeting_places = {name.substr(start, end - start)};  // "prterun-HOST-PID@1"
  }
  // Rank 0 is on mpirun's machine if any rank is, and otherwise on the second node of the list.
  // Only machines other than mpirun's get the list. They must skip any address of mpirun's that
  // they have themselves, such as that of Docker's bridge.
  if (const std::string next = SecondOpenMpiNode(Setting("OMPI_MCA_orte_node_regex"));
      !next.empty()) {
    std::erase_if(launch.meeting_places, IsThisMachine);
    launch.meeting_places.push_back(next);
  }
  launch.rank_zero_serves = true;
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
  if (IsSet("RANK") && IsSet("WORLD_SIZE") && IsSet("MASTER_ADDR")) return FromTorchrun();
  if (IsSet("OMPI_COMM_WORLD_RANK")) return FromOpenMpi();
  // A batch script has SLURM_PROCID too, but is no step. `srun --mpi=pmi2` also sets PMI_RANK.
  const bool in_step = IsSet("SLURM_STEP_NUM_TASKS");
  if (IsSet("PMI_RANK") && (IsSet("MPI_LOCALNRANKS") || !in_step)) return FromHydra();
  if (in_step) return FromSrun();
  return Launch{};
}

}  // namespace hvd
