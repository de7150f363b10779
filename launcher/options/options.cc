#include "launcher/options/options.h"

#include <wordexp.h>

#include <algorithm>
#include <filesystem>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "launcher/options/allocation.h"
#include "launcher/options/config_file.h"
#include "launcher/system/child.h"
#include "launcher/system/environment.h"
#include "platform/process.h"
#include "platform/settings.h"
#include "platform/status_macros.h"
#include "proto/encryption.h"

namespace hvd::launcher {
namespace {

constexpr auto kListingTimeout = std::chrono::seconds(30);
constexpr int kLongestCooldown = 3600;
constexpr int kMostSpares = 64;
constexpr double kLongestGraceSeconds = 1e6;  // Within what poll() can wait.

template <typename... Parts>
absl::Status Misuse(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

template <typename T>
absl::StatusOr<T> In(const std::string& source, absl::StatusOr<T> result) {
  if (result.ok()) return result;
  return Misuse(source, ": ", result.status().message());
}

void ExpandPaths(Arguments& arguments) {
  for (const Flag& flag : AllFlags()) {
    const auto given = arguments.values.find(KeyOf(flag));
    if (flag.kind != Flag::Kind::kPath || given == arguments.values.end()) continue;
    given->second = *CheckValue(flag, given->second);
  }
}

// Checks every value, and sets the variables that carry flags to the ranks.
absl::Status ExportFlags(Arguments& arguments, Options& options) {
  std::vector<std::string> ignored;
  for (const Flag& flag : AllFlags()) {
    const std::string key = KeyOf(flag);
    const std::string variable(absl::StripPrefix(flag.variable, "!"));
    const bool for_hvdrun = key == "start-timeout" || key == "elastic-timeout" ||
                            key == "network-interface" || key == "grace-seconds" ||
                            key == "torch-backend";
    const std::string inherited = for_hvdrun ? Lookup(options.environment, variable) : "";
    const bool inherits = !inherited.empty() && arguments.values.try_emplace(key, inherited).second;
    const auto given = arguments.values.find(key);
    if (given == arguments.values.end()) continue;
    const absl::StatusOr<std::string> value = CheckValue(flag, given->second);
    if (!value.ok()) return Misuse(inherits ? variable : "--" + key, " ", value.status().message());
    if (!variable.empty()) options.environment[variable] = *value;
    if (flag.help == nullptr) ignored.push_back("--" + key);
  }
  if (!ignored.empty()) {
    options.notes.push_back("ignoring what hvd has no use for: " + absl::StrJoin(ignored, ", "));
  }
  return absl::OkStatus();
}

// For values that CheckValue() has passed.
std::optional<int> Number(const Arguments& arguments, const std::string& key) {
  int number = 0;
  if (!absl::SimpleAtoi(Lookup(arguments.values, key), &number)) return std::nullopt;
  return number;
}

absl::Status AtMostOne(const Arguments& arguments, const std::vector<std::string>& keys) {
  const auto given = [&](const std::string& key) { return arguments.values.contains(key); };
  if (std::ranges::count_if(keys, given) <= 1) return absl::OkStatus();
  return Misuse("give only one of --", absl::StrJoin(keys, ", --"));
}

// The command that prints the hosts of a standing rendezvous.
std::string ListingCommand(const std::string& rendezvous) {
  const std::string hvdctl = FolderOf(reinterpret_cast<const void*>(&ListingCommand)) + "/hvdctl";
  return absl::StrCat(ShellQuote(hvdctl), " hosts --rendezvous ", ShellQuote(rendezvous));
}

absl::StatusOr<HostList> ChooseHosts(const Arguments& arguments, Options& options) {
  if (arguments.values.contains("rendezvous")) {
    Errand listing({"/bin/sh", "-c", ListingCommand(arguments.values.at("rendezvous"))},
                   options.environment, kListingTimeout);
    HVD_ASSIGN_OR_RETURN(const std::string text, In("hvdctl hosts", listing.Wait()));
    return In("the rendezvous's list of hosts", ParseHosts(text));
  }
  if (arguments.values.contains("hosts")) {
    return In("-H", ParseHosts(arguments.values.at("hosts"), options.default_slots));
  }
  if (arguments.values.contains("hostfile")) {
    const std::string& path = arguments.values.at("hostfile");
    HVD_ASSIGN_OR_RETURN(const std::string text, ReadFile(path));
    return In(path, ParseHosts(text + "\n", options.default_slots));
  }
  // An elastic job grows into the slots beyond -np.
  const int most = options.elastic ? Number(arguments, "max-num-proc").value_or(0) : options.size;
  HVD_ASSIGN_OR_RETURN(HostList hosts,
                       In("the scheduler's list of hosts",
                          HostsInAllocation(options.environment, most, options.notes)));
  if (hosts.empty()) {
    if (options.size == 0 && !arguments.values.contains("list-hosts")) {
      return Misuse("say how many ranks to start, with -np");
    }
    return HostList{{"localhost", std::max(options.size, 1)}};
  }
  return options.size > CountSlots(hosts) ? Spread(hosts, options.size) : hosts;
}

absl::Status SetSizes(const Arguments& arguments, Options& options) {
  const std::optional<int> fewest = Number(arguments, "min-num-proc");
  options.discovery_script = Lookup(arguments.values, "host-discovery-script");
  if (fewest && arguments.values.contains("rendezvous")) {
    options.discovery_script = ListingCommand(arguments.values.at("rendezvous"));
  }
  options.elastic = fewest || !options.discovery_script.empty();
  options.default_slots = std::min(Number(arguments, "slots-per-host").value_or(1), kMaxRanks);
  options.size = Number(arguments, "num-proc").value_or(0);
  if (options.discovery_script.empty()) {
    HVD_ASSIGN_OR_RETURN(options.hosts, ChooseHosts(arguments, options));
    const int64_t slots = CountSlots(options.hosts);
    if (slots == 0) return Misuse("the list of hosts has no slots");
    if (options.size > slots) {
      return Misuse("-np asks for ", options.size, " ranks, but the hosts have ", slots, " slots");
    }
    if (options.size == 0) {
      options.size = fewest.value_or(static_cast<int>(std::min<int64_t>(slots, kMaxRanks + 1)));
    }
  } else if (options.size == 0) {
    options.size = fewest.value_or(1);
  }
  if (options.size > kMaxRanks) return Misuse("a job can have at most ", kMaxRanks, " ranks");
  options.min_size = fewest.value_or(options.size);
  options.max_size =
      options.elastic ? std::min(Number(arguments, "max-num-proc").value_or(kMaxRanks), kMaxRanks)
                      : options.size;
  if (options.min_size > options.size || options.size > options.max_size) {
    return Misuse("-np must be from --min-np to --max-np");
  }
  if (!options.elastic && arguments.values.contains("max-num-proc")) {
    options.notes.emplace_back("--max-np needs --min-np or --host-discovery-script; ignoring it");
  }
  return absl::OkStatus();
}

absl::StatusOr<Cooldown> ParseCooldown(const std::string& text) {
  const std::pair<std::string, std::string> ends = absl::StrSplit(text, ' ');
  int low = 0;
  int high = 0;
  if (!absl::SimpleAtoi(ends.first, &low) || !absl::SimpleAtoi(ends.second, &high) || low < 1 ||
      low > high || high > kLongestCooldown) {
    return Misuse("--blacklist-cooldown-range needs LO and HI with 1 <= LO <= HI <= ",
                  kLongestCooldown, ", not '", text, "'");
  }
  return Cooldown{std::chrono::seconds(low), std::chrono::seconds(high)};
}

absl::StatusOr<bool> UsesSlurm(const Arguments& arguments, const Options& options) {
  const std::string choice = Lookup(arguments.values, "launch-with");
  const bool allocated = !Lookup(options.environment, "SLURM_JOB_ID").empty();
  if (choice == "srun" && !allocated) return Misuse("--launch-with srun needs a Slurm allocation");
  // The token and the ranks' output would travel on srun's connections, which have no encryption.
  if (AsksForEncryption(options.environment) && choice.empty()) return false;
  if (AsksForEncryption(options.environment) && choice == "srun") {
    return Misuse(
        "--encrypt can't launch with srun, which would carry the job's token in clear; use "
        "--launch-with ssh, or start the ranks with `HVD_ENCRYPT=1 srun` in place of hvdrun");
  }
  if (choice == "srun" || choice == "ssh") return choice == "srun";
  if (!choice.empty()) return Misuse("--launch-with must be ssh or srun, not '", choice, "'");
  const HostList nodes = AllocatedHosts(options.environment).value_or(HostList{});
  return allocated && options.ssh_flags.empty() && !options.hosts.empty() &&
         std::ranges::all_of(options.hosts, [&](const HostSlots& host) {
           return std::ranges::count(nodes, host.name, &HostSlots::name) > 0;
         });
}

absl::Status SetConsole(const Arguments& arguments, Options& options) {
  const auto text = [&](const char* key) { return Lookup(arguments.values, key); };
  options.output_folder = text("output-filename");
  options.timestamps = text("prefix-output-with-timestamp") == "1";
  options.prefixes = text("no-prefix") != "1";
  options.terminals = text("no-tty") != "1";
  options.verbose = text("verbose") == "1";
  options.stdin_rank = Number(arguments, "stdin-rank");
  if (options.stdin_rank >= options.size) {
    return Misuse("--stdin-rank must be below the job's ", options.size, " ranks");
  }
  const std::string shown = text("show-ranks");
  for (const absl::string_view range : absl::StrSplit(shown, ',', absl::SkipWhitespace())) {
    const std::vector<absl::string_view> ends = absl::StrSplit(range, absl::MaxSplits('-', 1));
    auto& [first, last] = options.shown_ranks.emplace_back();
    if (!absl::SimpleAtoi(ends.front(), &first) || !absl::SimpleAtoi(ends.back(), &last) ||
        first > last || first >= options.max_size) {
      return Misuse("--show-ranks needs ranks of the job, such as 0 or 0,4-7, not '", range, "'");
    }
  }
  return absl::OkStatus();
}

absl::Status SetTorch(const Arguments& arguments, Options& options) {
  options.torchrun_variables = !arguments.values.contains("no-torchrun-env");
  if (!arguments.values.contains("torch-backend")) return absl::OkStatus();
  if (const std::string& name = arguments.values.at("torch-backend"); name != "hvd") {
    return Misuse("--torch-backend can only be hvd, not '", name, "'");
  }
  if (options.elastic || options.through_mpirun || !options.torchrun_variables) {
    return Misuse("--torch-backend does not go with an elastic job, --mpi or --no-torchrun-env");
  }
  return absl::OkStatus();
}

absl::Status SetRecovery(const Arguments& arguments, Options& options) {
  options.spares = Number(arguments, "spares").value_or(0);
  options.max_restarts = Number(arguments, "max-restarts").value_or(options.spares);
  if (options.spares > kMostSpares) return Misuse("--spares can be at most ", kMostSpares);
  if (options.spares > 0 && options.max_restarts == 0) {
    return Misuse("--spares is of no use with --max-restarts 0");
  }
  if (options.max_restarts > 0 && (options.through_mpirun || options.exchange_fd)) {
    return Misuse("--max-restarts and --spares do not go with --mpi or horovod.run()");
  }
  if (arguments.values.contains("evict-stragglers") && !options.elastic) {
    return Misuse("--evict-stragglers needs --min-np or --host-discovery-script");
  }
  if (const auto mode = arguments.values.find("guards"); mode != arguments.values.end()) {
    if (mode->second != "warn" && mode->second != "error" && mode->second != "off") {
      return Misuse("--guards must be warn, error or off, not '", mode->second, "'");
    }
  }
  if (!arguments.values.contains("state-dir")) return absl::OkStatus();
  std::string& folder = options.environment["HVD_STATE_DIR"];
  if (folder.empty()) return Misuse("--state-dir needs a folder's name");
  std::error_code ignored;
  folder = std::filesystem::absolute(folder, ignored);  // A rank may start in another folder.
  return absl::OkStatus();
}

// Splits --mpi-args as a shell would. Without mpirun, only its variables count.
absl::Status SetMpi(const Arguments& arguments, Options& options) {
  wordexp_t split{};
  if (wordexp(Lookup(arguments.values, "mpi-args").c_str(), &split, WRDE_NOCMD) != 0) {
    return Misuse("--mpi-args has an open quote, or a shell's operator outside quotes");
  }
  const std::vector<std::string>& words =
      options.mpi_arguments = {split.we_wordv, split.we_wordv + split.we_wordc};
  wordfree(&split);
  if (arguments.values.contains("mpi")) {
    const char* obstacle = options.elastic                            ? "the job is elastic"
                           : arguments.values.contains("exchange-fd") ? "it runs a function"
                           : !IsOnPath("mpirun", options.environment) ? "there is no mpirun"
                                                                      : nullptr;
    options.through_mpirun = obstacle == nullptr;
    if (obstacle) options.notes.push_back(absl::StrCat("ignoring --mpi, because ", obstacle));
  }
  std::vector<std::string> ignored;
  if (options.through_mpirun) {
    for (const char* key : {"output-filename", "prefix-output-with-timestamp", "show-ranks",
                            "stdin-rank", "mps", "launch-with"}) {
      if (arguments.values.contains(key)) ignored.push_back(absl::StrCat("--", key));
    }
  }
  for (size_t i = 0; i < words.size() && !options.through_mpirun; ++i) {
    if (words[i] == "-x" && i + 1 < words.size()) {
      Assign(options.environment, words[++i]);  // A bare name is passed on anyway.
    } else if (words[i] == "-genv" && i + 2 < words.size()) {
      options.environment[words[i + 1]] = words[i + 2];
      i += 2;
    } else {
      ignored.push_back(words[i]);
    }
  }
  if (!ignored.empty()) {
    options.notes.push_back(absl::StrCat(options.through_mpirun ? "with" : "without",
                                         " mpirun, ignoring ", absl::StrJoin(ignored, " ")));
  }
  return absl::OkStatus();
}

// As in a shell, the command may begin with NAME=value.
bool IsAssignment(const std::string& word) {
  const size_t sign = word.find('=');
  return sign != word.npos && sign > 0 &&
         std::ranges::all_of(word.substr(0, sign), [](char letter) {
           return absl::ascii_isalnum(letter) || letter == '_';
         });
}

}  // namespace

absl::StatusOr<Options> MakeOptions(Arguments arguments, Variables environment) {
  Options options{.environment = std::move(environment)};
  const auto text = [&](const char* key) { return Lookup(arguments.values, key); };
  HVD_RETURN_IF_ERROR(
      AtMostOne(arguments, {"hosts", "hostfile", "host-discovery-script", "rendezvous"}));
  HVD_RETURN_IF_ERROR(AtMostOne(arguments, {"gloo", "mpi", "jsrun"}));
  ExpandPaths(arguments);
  if (const std::string path = text("config-file"); !path.empty()) {
    HVD_ASSIGN_OR_RETURN(const std::string yaml, ReadFile(path));
    HVD_ASSIGN_OR_RETURN(const auto unknown, In(path, ApplyConfig(yaml, arguments)));
    if (!unknown.empty()) {
      options.notes.push_back(path + ": ignoring unknown keys: " + absl::StrJoin(unknown, ", "));
    }
  }
  HVD_RETURN_IF_ERROR(ExportFlags(arguments, options));
  HVD_RETURN_IF_ERROR(SetSizes(arguments, options));

  auto word = arguments.command.begin();
  for (; word != arguments.command.end() && IsAssignment(*word); ++word) {
    Assign(options.environment, *word);
  }
  options.command.assign(word, arguments.command.end());
  if (options.command.empty() && !arguments.values.contains("list-hosts")) {
    return Misuse("there is no command to run");
  }

  if (arguments.values.contains("blacklist-cooldown-range")) {
    HVD_ASSIGN_OR_RETURN(options.cooldown, ParseCooldown(text("blacklist-cooldown-range")));
  }
  options.reset_limit = Number(arguments, "reset-limit");
  if (const auto seconds = Number(arguments, "elastic-timeout")) {
    options.elastic_timeout = std::chrono::seconds(*seconds);
  }
  if (const auto seconds = Number(arguments, "start-timeout")) {
    options.start_timeout = std::chrono::seconds(*seconds);
  }
  for (const auto& [key, flag] : {std::pair{"ssh-port", "-p"}, {"ssh-identity-file", "-i"}}) {
    if (!text(key).empty()) options.ssh_flags.insert(options.ssh_flags.end(), {flag, text(key)});
  }
  HVD_RETURN_IF_ERROR(SetMpi(arguments, options));
  HVD_RETURN_IF_ERROR(SetTorch(arguments, options));
  HVD_RETURN_IF_ERROR(SetConsole(arguments, options));
  if (double seconds = 0; absl::SimpleAtod(text("grace-seconds"), &seconds)) {
    options.grace = std::chrono::duration<double>(std::min(seconds, kLongestGraceSeconds));
  }
  HVD_ASSIGN_OR_RETURN(options.slurm, UsesSlurm(arguments, options));
  options.exchange_fd = Number(arguments, "exchange-fd");
  HVD_RETURN_IF_ERROR(SetRecovery(arguments, options));
  options.interfaces = text("network-interface");
  options.mps = text("mps") == "1";
  return options;
}

}  // namespace hvd::launcher
