// hvdctl. See docs/hvdctl.md.
#include <getopt.h>
#include <google/protobuf/util/json_util.h>
#include <unistd.h>

#include <array>
#include <cstdio>

#include "launcher/ctl/certificates.h"
#include "launcher/ctl/jobs.h"
#include "launcher/ctl/table.h"
#include "launcher/system/output.h"
#include "launcher/system/python.h"
#include "platform/resolver.h"
#include "platform/settings.h"
#include "platform/status_macros.h"
#include "proto/types.h"
#include "rendezvous/cluster_client.h"
#include "rendezvous/credentials.h"

namespace hvd::ctl {
namespace {

constexpr char kUsage[] = R"(usage: hvdctl COMMAND
  status [--json] [--watch] [--rendezvous HOST]
      the jobs that have a rank or an hvdrun on this machine, and the registered hosts
  doctor [-H HOSTS | --hostfile FILE | --rendezvous HOST] [FLAG...]
      check hosts, and say how to mend them; see hvdctl doctor --help
  check-gpu [-H HOSTS | --hostfile FILE | --rendezvous HOST] [FLAG...]
      check and time collectives on all GPUs; see hvdctl check-gpu --help
  export-state FOLDER FILE
      write a state folder's newest commit as a checkpoint; see hvdctl export-state --help
  hosts --rendezvous HOST
      print the registered hosts as a host file
  certificates FOLDER
      make the keys and certificates of a standing cluster
  --version

$HVD_RENDEZVOUS is the default of --rendezvous for status and hosts.
)";
constexpr int kMisused = 2;
constexpr int kWatchSeconds = 1;

struct Flags {
  int json = 0;
  int watch = 0;
  std::string rendezvous = Setting("HVD_RENDEZVOUS");
};

absl::StatusOr<std::vector<NodeEntry>> ListNodes(const std::string& rendezvous) {
  HVD_ASSIGN_OR_RETURN(const Endpoint where, Endpoint::Parse(rendezvous, kClusterPort));
  HVD_ASSIGN_OR_RETURN(const std::string credentials, ReadCredentials(kUserRole));
  return ClusterClient(where.ToString(), credentials).ListNodes();
}

absl::Status PrintHosts(const Flags& flags) {
  HVD_ASSIGN_OR_RETURN(const auto nodes, ListNodes(flags.rendezvous));
  for (const NodeEntry& node : nodes) std::printf("%s slots=%d\n", node.name.c_str(), node.slots);
  return absl::OkStatus();
}

absl::Status PrintStatus(const Flags& flags) {
  wire::Overview overview;
  if (!flags.rendezvous.empty()) {
    HVD_ASSIGN_OR_RETURN(const auto nodes, ListNodes(flags.rendezvous));
    for (const NodeEntry& node : nodes) {
      wire::Overview::Node& entry = *overview.add_nodes();
      entry.set_name(node.name);
      entry.set_slots(node.slots);
      entry.set_jobs(node.jobs);
    }
  }
  GatherJobs(overview);
  std::string text;
  if (flags.json) {
    google::protobuf::util::JsonPrintOptions style;
    style.always_print_primitive_fields = style.preserve_proto_field_names = true;
    google::protobuf::util::MessageToJsonString(overview, &text, style);
    text += '\n';
  } else if (flags.watch) {
    text = isatty(STDOUT_FILENO) ? "\033[H\033[J" + FormatOverview(overview)
                                 : FormatOverview(overview) + "\n";
  } else {
    text = FormatOverview(overview);
  }
  std::fputs(text.c_str(), stdout);
  std::fflush(stdout);
  return absl::OkStatus();
}

int Finish(const absl::Status& status) {
  if (!status.ok()) std::fprintf(stderr, "hvdctl: %s\n", std::string(status.message()).c_str());
  return status.ok() ? 0 : 1;
}

int Misused() {
  std::fputs(kUsage, stderr);
  return kMisused;
}

int Main(int argc, char** argv) {
  const std::string first = argc > 1 ? argv[1] : "";
  if (first == "doctor") {
    return launcher::BecomePython("horovod.runner.doctor", {argv + 2, argv + argc});
  }
  if (first == "check-gpu") {
    return launcher::BecomePython("horovod.runner.check_gpu", {argv + 2, argv + argc});
  }
  if (first == "export-state") {
    return launcher::BecomePython("horovod.runner.export_state", {argv + 2, argv + argc});
  }
  if (first == "--version") return std::puts(kVersion) < 0;
  Flags flags;
  const std::array<option, 5> options = {{{"json", no_argument, &flags.json, 1},
                                          {"watch", no_argument, &flags.watch, 1},
                                          {"help", no_argument, nullptr, 'h'},
                                          {"rendezvous", required_argument, nullptr, 'r'},
                                          {}}};
  for (int code = 0; code != -1; code = getopt_long(argc, argv, "h", options.data(), nullptr)) {
    if (code == '?') return Misused();
    if (code == 'h') return std::fputs(kUsage, stdout) < 0;
    if (code == 'r') flags.rendezvous = optarg;
  }
  const std::vector<std::string> words(argv + optind, argv + argc);
  if (words.size() == 2 && words[0] == "certificates") return Finish(WriteCertificates(words[1]));
  if (words.size() != 1) return Misused();
  if (words[0] == "hosts" && !flags.rendezvous.empty()) return Finish(PrintHosts(flags));
  if (words[0] != "status") return Misused();
  while (true) {
    const int exit_code = Finish(PrintStatus(flags));
    if (!flags.watch || std::ferror(stdout)) return exit_code;
    sleep(kWatchSeconds);
  }
}

}  // namespace
}  // namespace hvd::ctl

int main(int argc, char** argv) {
  hvd::UseSystemResolver();
  return hvd::launcher::FlushOutput("hvdctl", hvd::ctl::Main(argc, argv));
}
