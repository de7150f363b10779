#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "launcher/options/flags.h"

namespace hvd::launcher {
namespace {

using enum Flag::Kind;

constexpr Flag kFlags[] = {
    {"help h", kSwitch, "print this text"},
    {"version v", kSwitch, "print the version"},
    {"check-build cb", kSwitch, "list the frameworks and operations that are available"},
    {"verbose", kSwitch, "say what hvdrun does"},
    {"config-file", kPath, "a YAML file of settings; flags win over it"},

    {"num-proc np n", kPositive, "how many ranks; by default every slot"},
    {"hosts H", kText, "host:slots,host:slots,...; by default the allocation or this machine"},
    {"hostfile", kPath, "a file with 'host slots=N' on each line"},
    {"rendezvous", kText, "use the hosts that are registered with this standing rendezvous"},
    {"list-hosts", kSwitch, "print the hosts and their slots, and start nothing"},
    {"launch-with", kText, "ssh or srun; by default srun for the hosts of a Slurm allocation"},
    {"ssh-port p", kPositive, "the port of sshd on the hosts"},
    {"ssh-identity-file i", kPath, "the private key for ssh"},
    {"start-timeout", kPositive, "seconds for a host to answer (30)", "", "HOROVOD_START_TIMEOUT"},
    {"network-interface network-interfaces", kList, "each host uses the first of these that it has",
     "", "HOROVOD_GLOO_IFACE"},
    {"output-filename", kPath, "also copy output to this folder, as rank.N/stdout and stderr"},
    {"prefix-output-with-timestamp prefix-timestamp", kSwitch, "put the time before each line"},
    {"no-prefix", kSwitch, "put no rank before each line"},
    {"show-ranks", kList, "print only these ranks' output, such as 0 or 0,4-7"},
    {"no-tty", kSwitch, "give the ranks no terminal, even if hvdrun has one"},
    {"stdin-rank", kCount, "pass standard input to this rank"},
    {"grace-seconds", kNumber, "how long ranks have to end after a signal (30)", "",
     "HVD_GRACE_SECONDS"},
    {"torch-backend", kText,
     "hvd: use it where the program asks torch.distributed for Gloo or NCCL", "",
     "HVD_TORCH_BACKEND"},
    {"no-torchrun-env", kSwitch, "leave out RANK, MASTER_ADDR and torchrun's other variables"},
    {"mpi", kSwitch, "launch through mpirun, for programs that also use MPI"},
    {"mpi-args", kText, "more arguments for mpirun; its -x NAME=value also works without --mpi"},
    {"encrypt", kSwitch, "use TLS on every connection between hosts", "no-encrypt", "HVD_ENCRYPT",
     "encrypt"},
    {"mps", kSwitch, "run a private CUDA MPS daemon on each host"},
    {"tcp", kSwitch, "keep NCCL off InfiniBand", "", "NCCL_IB_DISABLE"},

    {"host-discovery-script", kText, "elastic: a command that prints the hosts of the moment"},
    {"min-num-proc min-np", kPositive, "elastic: the fewest ranks to go on with (-np)"},
    {"max-num-proc max-np", kPositive, "elastic: the most ranks to use (all slots)"},
    {"slots-per-host", kPositive, "the slots of a host that is listed without any (1)"},
    {"elastic-timeout", kPositive, "elastic: seconds to wait for enough ranks (600)", "",
     "HOROVOD_ELASTIC_TIMEOUT"},
    {"reset-limit", kCount, "elastic: fail after this many changes of membership"},
    {"blacklist-cooldown-range", kPair, "elastic: retry a failed host after LO to HI seconds"},

    {"max-restarts", kCount,
     "how often to replace a host's failed ranks, or to restart a program that is not elastic"},
    {"spares", kCount, "for an elastic program: how many loaded workers stand by on each host"},
    {"state-dir", kPath, "make commits durable in this folder, and resume from it", "",
     "HVD_STATE_DIR"},
    {"state-interval", kNumber, "the fewest seconds between two durable commits (60)", "",
     "HVD_STATE_INTERVAL"},
    {"guards", kText, "warn, error or off: for replicas that differ, NaNs and stragglers (warn)",
     "", "HVD_GUARDS"},
    {"evict-stragglers", kSwitch, "elastic: drop a rank or a host that stays slow", "",
     "HVD_EVICT_STRAGGLERS"},
    {"time-summary", kSwitch, "end with the shares of training, waiting and recovery", "",
     "HVD_TIME_SUMMARY"},

    {"fusion-threshold-mb", kMebibytes, "the most MiB to fuse into one operation", "",
     "HOROVOD_FUSION_THRESHOLD", "params.fusion_threshold_mb"},
    {"compression", kCompression, "fp16, bf16 or int8: how float32 sums travel between hosts", "",
     "HVD_COMPRESSION"},
    {"cache-capacity", kCount, "how many tensors negotiation remembers", "",
     "HOROVOD_CACHE_CAPACITY", "params.cache_capacity"},
    {"timeline-filename", kPath, "write a timeline to this file", "", "HOROVOD_TIMELINE",
     "timeline.filename"},
    {"timeline-mark-cycles", kSwitch, "mark cycles in the timeline", "no-timeline-mark-cycles",
     "HOROVOD_TIMELINE_MARK_CYCLES", "timeline.mark_cycles"},
    {"stall-check", kSwitch, "watch for ranks that keep others waiting (on)", "no-stall-check",
     "!HOROVOD_STALL_CHECK_DISABLE", "stall_check.enabled"},
    {"stall-check-warning-time-seconds", kNumber, "warn of a stall after this long", "",
     "HOROVOD_STALL_CHECK_TIME_SECONDS", "stall_check.warning_time_seconds"},
    {"stall-check-shutdown-time-seconds", kNumber, "fail after this long; 0 is never", "",
     "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS", "stall_check.shutdown_time_seconds"},
    {"log-level", kLogLevel, "TRACE, DEBUG, INFO, WARNING, ERROR or FATAL", "", "HOROVOD_LOG_LEVEL",
     "logging.level"},
    {"log-with-timestamp no-log-hide-timestamp", kSwitch, "put the time in log lines (on)",
     "log-without-timestamp log-hide-timestamp", "!HOROVOD_LOG_HIDE_TIME",
     "logging.with_timestamp"},
    {"autotune", kSwitch, "tune settings while the job runs", "no-autotune", "HOROVOD_AUTOTUNE",
     "autotune.enabled"},
    {"autotune-log-file", kPath, "write what was tried to this CSV file", "",
     "HOROVOD_AUTOTUNE_LOG", "autotune.log_file"},
    {"autotune-warmup-samples", kCount, "samples to discard first", "",
     "HOROVOD_AUTOTUNE_WARMUP_SAMPLES", "autotune.warmup_samples"},
    {"autotune-steps-per-sample", kCount, "steps in each sample", "",
     "HOROVOD_AUTOTUNE_STEPS_PER_SAMPLE", "autotune.steps_per_sample"},
    {"autotune-bayes-opt-max-samples", kCount, "the most samples to take", "",
     "HOROVOD_AUTOTUNE_BAYES_OPT_MAX_SAMPLES", "autotune.bayes_opt_max_samples"},
    {"gloo", kSwitch, "what hvd does anyway"},
    {"exchange-fd", kCount, "for horovod.run(): a file with the ranks' input and results"},

    {"autotune-gaussian-process-noise", kFraction, "how little to trust one sample, from 0 to 1",
     "", "HOROVOD_AUTOTUNE_GAUSSIAN_PROCESS_NOISE", "autotune.gaussian_process_noise"},
    {"cycle-time-ms", kNumber, nullptr, "", "HOROVOD_CYCLE_TIME", "params.cycle_time_ms"},
    {"hierarchical-allreduce", kSwitch, nullptr, "no-hierarchical-allreduce",
     "HOROVOD_HIERARCHICAL_ALLREDUCE", "params.hierarchical_allreduce"},
    {"hierarchical-allgather", kSwitch, nullptr, "no-hierarchical-allgather",
     "HOROVOD_HIERARCHICAL_ALLGATHER", "params.hierarchical_allgather"},
    {"torus-allreduce", kSwitch, nullptr, "no-torus-allreduce", "HOROVOD_TORUS_ALLREDUCE",
     "params.torus_allreduce"},
    {"mpi-threads-disable", kSwitch, nullptr, "no-mpi-threads-disable",
     "HOROVOD_MPI_THREADS_DISABLE", "library_options.mpi_threads_disable"},
    {"num-nccl-streams", kCount, nullptr, "", "HOROVOD_NUM_NCCL_STREAMS",
     "library_options.num_nccl_streams"},
    {"thread-affinity", kText, nullptr, "", "HOROVOD_THREAD_AFFINITY",
     "library_options.thread_affinity"},
    {"gloo-timeout-seconds", kCount, nullptr, "", "HOROVOD_GLOO_TIMEOUT_SECONDS",
     "library_options.gloo_timeout_seconds"},
    {"jsrun"},
    {"binding-args", kText},
    {"disable-cache"},
};

const char* Placeholder(Flag::Kind kind) {
  if (kind == kSwitch) return "";
  if (kind == kPair) return " LO HI";
  if (kind == kPath) return " PATH";
  return kind == kText || kind == kList || kind == kLogLevel ? " TEXT" : " N";
}

}  // namespace

std::span<const Flag> AllFlags() { return kFlags; }

std::string KeyOf(const Flag& flag) {
  return std::string(*absl::StrSplit(flag.names, ' ').begin());
}

std::string Usage() {
  std::string text = "usage: hvdrun [FLAG...] COMMAND [ARGUMENT...]\n\n";
  std::string ignored;
  for (const Flag& flag : kFlags) {
    if (flag.help == nullptr) {
      absl::StrAppend(&ignored, "  --", KeyOf(flag), "\n");
      continue;
    }
    std::string names;
    const std::string all = absl::StrCat(flag.names, " ", flag.off_names);
    for (const absl::string_view name : absl::StrSplit(all, ' ', absl::SkipEmpty())) {
      absl::StrAppend(&names, names.empty() ? "" : ", ", name.size() > 2 ? "--" : "-", name);
    }
    absl::StrAppendFormat(&text, "  %s%s\n      %s\n", names, Placeholder(flag.kind), flag.help);
  }
  return absl::StrCat(text, "\nAccepted for horovodrun's sake, with no effect:\n", ignored);
}

}  // namespace hvd::launcher
