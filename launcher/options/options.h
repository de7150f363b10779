// What the user asked for, checked.
#ifndef HVD_LAUNCHER_OPTIONS_OPTIONS_H_
#define HVD_LAUNCHER_OPTIONS_OPTIONS_H_

#include <chrono>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "launcher/options/flags.h"
#include "launcher/options/hosts.h"
#include "rendezvous/generation.h"

namespace hvd::launcher {

struct Cooldown {
  std::chrono::seconds shortest;
  std::chrono::seconds longest;
};

struct Options {
  std::vector<std::string> command;
  Variables environment;  // hvdrun's own, with what the flags set.
  std::vector<std::string> notes;

  HostList hosts;      // Empty with a discovery script.
  bool slurm = false;  // Supervisors start as steps of the allocation, not through ssh.
  int size = 0;        // The slots needed to start.
  int min_size = 0;
  int max_size = 0;

  bool elastic = false;
  std::string discovery_script;
  int default_slots = 1;
  std::chrono::seconds elastic_timeout{600};
  std::optional<int> reset_limit;
  std::optional<Cooldown> cooldown;
  int max_restarts = 0;
  int spares = 0;  // For each host.

  std::vector<std::string> ssh_flags;
  std::chrono::seconds start_timeout{30};
  std::string interfaces;
  bool mps = false;
  std::chrono::duration<double> grace{30};  // For the ranks to end after a signal.
  bool torchrun_variables = true;
  bool through_mpirun = false;
  std::vector<std::string> mpi_arguments;

  std::string output_folder;
  bool timestamps = false;
  bool prefixes = true;
  bool terminals = true;
  std::vector<std::pair<int, int>> shown_ranks;  // Each range's first and last. Empty for all.
  std::optional<int> stdin_rank;
  bool verbose = false;
  // A file that holds the ranks' input, and gets their results appended. See horovod/runner.
  std::optional<int> exchange_fd;
};

// Reads the config file and the host file. Every error is the user's.
absl::StatusOr<Options> MakeOptions(Arguments arguments, Variables environment);

}  // namespace hvd::launcher

#endif  // HVD_LAUNCHER_OPTIONS_OPTIONS_H_
