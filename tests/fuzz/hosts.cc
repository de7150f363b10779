// Lists of hosts: those that people give hvdrun, and those that schedulers leave in variables.
#include "launcher/options/hosts.h"

#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "client/bootstrap/node_lists.h"
#include "tests/fuzz/targets.h"

namespace hvd::fuzz {
namespace {

using launcher::HostList;

// A few digits can name a million hosts. That is valid, but would take up all the fuzzer's time.
bool NamesManyHosts(absl::string_view text) {
  int digits = 0;
  bool in_range = false;
  for (const char letter : text) {
    in_range = letter == '[' || (in_range && letter != ']');
    digits += in_range && absl::ascii_isdigit(letter);
  }
  return digits > 5;
}

bool CheckOutcome(const absl::StatusOr<HostList>& hosts) {
  if (!hosts.ok()) {
    const absl::string_view message = hosts.status().message();
    Require(absl::IsInvalidArgument(hosts.status()) && message.size() < 1000 &&
                std::ranges::all_of(message, absl::ascii_isprint),
            "an error is short and printable");
    return false;
  }
  std::set<std::string> names;
  std::string written;
  for (const auto& [name, slots] : *hosts) {
    Require(names.insert(name).second, "each host comes once");
    Require(slots >= 1 && slots <= kMaxRanks, "slots are within their limits");
    Require(!name.empty() && name[0] != '-' && std::ranges::all_of(name, absl::ascii_isgraph) &&
                name.find_first_of("\"'`$;&|<>()[]{}*?\\#") == name.npos,
            "a name is safe to give to ssh");
    absl::StrAppend(&written, name, " slots=", slots, "\n");
  }
  const auto again = launcher::ParseHosts(written);
  Require(again.ok() && *again == *hosts, "a list round-trips through a host file");
  return true;
}

bool CheckHostList(absl::string_view input) {
  return !NamesManyHosts(input) && CheckOutcome(launcher::ParseHosts(input));
}

// The input's first line is a list of nodes, and the rest is Slurm's list of their task counts.
bool CheckSchedulerHosts(absl::string_view input) {
  const std::pair<std::string, std::string> lines = absl::StrSplit(input, absl::MaxSplits('\n', 1));
  const auto& [nodes, tasks] = lines;
  const std::string first = FirstSlurmNode(nodes), second = SecondOpenMpiNode(nodes);
  Require(first.size() <= nodes.size() && second.size() <= nodes.size() + 32,
          "a node's name is not much longer than its list");
  if (NamesManyHosts(input)) return false;

  const auto slurm = launcher::AllocatedHosts({{"SLURM_JOB_NODELIST", nodes}});
  // Slurm writes no blank, no sign and no empty entry. The two parsers may differ on those.
  const bool plain = std::ranges::all_of(nodes, absl::ascii_isgraph) &&
                     !absl::StartsWith(nodes, ",") && !absl::StrContains(nodes, '+');
  if (CheckOutcome(slurm) && plain && !slurm->empty()) {
    Require(first == slurm->front().name, "ranks and hvdrun agree on Slurm's first node");
  }
  const bool with_tasks = CheckOutcome(
      launcher::AllocatedHosts({{"SLURM_JOB_NODELIST", nodes}, {"SLURM_TASKS_PER_NODE", tasks}}));
  const bool lsf = CheckOutcome(launcher::AllocatedHosts({{"LSB_MCPU_HOSTS", nodes}}));
  return with_tasks || lsf || !second.empty();
}

}  // namespace

Target HostLists() {
  return {"host_lists",
          CheckHostList,
          {"a:2,b:4,a", "a slots=2 # first\nuser@b max-slots=4\r\nc cpu=1", "rack[1-2]n[08,9]:2",
           "[::1]:2,[fe80::1%eth0]", "a 4 all.q@a UNDEFINED"}};
}

Target SchedulerHosts() {
  return {"scheduler_hosts",
          CheckSchedulerHosts,
          {"rack[1-2]n[08,9],gpu3\n2(x3),1", "a 2 b 4", "head,gpu[2:7-9,12].lan@0(5)"}};
}

}  // namespace hvd::fuzz
