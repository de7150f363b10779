#include "launcher/job/mpirun.h"

#include <algorithm>
#include <cstdio>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "launcher/system/child.h"
#include "launcher/system/environment.h"
#include "platform/status_macros.h"

namespace hvd::launcher {
namespace {

using CommandLine = std::vector<std::string>;

// Only the slots that the job uses, so that mpirun places the ranks as hvdrun would.
std::string UsedSlots(const Options& options) {
  std::vector<std::string> entries;
  int left = options.size;
  for (const auto& [name, slots] : options.hosts) {
    if (left > 0) entries.push_back(absl::StrCat(name, ":", std::min(slots, left)));
    left -= slots;
  }
  return absl::StrJoin(entries, ",");
}

CommandLine OpenMpiFlags(const Options& options, const Variables& variables) {
  CommandLine flags = {"--allow-run-as-root", "-H", UsedSlots(options)};
  const auto add = [&](const CommandLine& more) {
    flags.insert(flags.end(), more.begin(), more.end());
  };
  // Open MPI refuses an option that is given twice.
  for (const CommandLine& option : {CommandLine{"-bind-to", "none"}, {"-map-by", "slot"}}) {
    const auto is_given = [&](const std::string& word) { return absl::EndsWith(word, option[0]); };
    if (std::ranges::none_of(options.mpi_arguments, is_given)) add({"-" + option[0], option[1]});
  }
  if (options.prefixes) add({"--tag-output"});
  if (!options.ssh_flags.empty())
    add({"--mca", "plm_rsh_args", absl::StrJoin(options.ssh_flags, " ")});
  for (const auto& [name, value] : variables) {
    if (!StaysOnThisMachine(name)) add({"-x", name});
  }
  return flags;
}

// MPICH and Intel MPI, which pass on the environment by themselves.
CommandLine HydraFlags(const Options& options) {
  CommandLine flags = {"-hosts", UsedSlots(options)};
  if (options.prefixes) flags.emplace_back("-prepend-rank");
  return flags;
}

}  // namespace

absl::Status BecomeMpirun(const Options& options) {
  for (const std::string& note : options.notes) std::fprintf(stderr, "hvdrun: %s\n", note.c_str());
  Variables variables = options.environment;
  variables["PYTHONUNBUFFERED"] = "1";
  HVD_ASSIGN_OR_RETURN(const std::string version,
                       Errand({"mpirun", "--version"}, variables, options.start_timeout).Wait());
  const bool is_hydra = absl::StrContains(version, "HYDRA") || absl::StrContains(version, "Intel");
  CommandLine words = {"mpirun", "-np", absl::StrCat(options.size)};
  for (const CommandLine& more : {is_hydra ? HydraFlags(options) : OpenMpiFlags(options, variables),
                                  options.mpi_arguments, options.command}) {
    words.insert(words.end(), more.begin(), more.end());
  }
  if (options.verbose) std::fprintf(stderr, "hvdrun: %s\n", absl::StrJoin(words, " ").c_str());
  return Execute(words, variables);
}

}  // namespace hvd::launcher
