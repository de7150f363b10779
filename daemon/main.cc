// The program hvd-agent, which hvdrun or init() starts.
#include <fcntl.h>
#include <getopt.h>
#include <sys/resource.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdio>

#include "absl/strings/numbers.h"
#include "daemon/agent.h"
#include "daemon/exchange/network_report.h"
#include "daemon/node/services.h"
#include "platform/limit_guard.h"
#include "platform/resolver.h"
#include "window/device/loader.h"

namespace hvd {
namespace {

constexpr char kUsage[] = R"(usage: hvd-agent --listen-fd N [--supervised]
       hvd-agent node | rendezvous
       hvd-agent --transport IP | --fabric IP
       hvd-agent --nccl-version | --version | --help

Serves one job's ranks on this host. hvdrun and init() start it by themselves.

  --listen-fd N   the socket on which ranks connect
  --supervised    run until standard input is closed; otherwise detach, and end with the last rank
  node            be the host's standing agent
  rendezvous      be a cluster's standing rendezvous; variables set both up (docs/services.md)
  --transport IP  print the transport of a job with rank 0 at this address, and the RDMA devices
  --fabric IP     print the libfabric, provider and device that an agent at this address would use
  --nccl-version  print the version code of the NCCL that would be loaded, or 0
)";

int PrintNcclVersion() {
  const auto driver = LoadGpuDriver();
  std::printf("%d\n", driver.ok() ? (*driver)->NcclVersion(NcclLibraryPath()).value_or(0) : 0);
  return 0;
}

// Leaves the session and the open files of the rank that started the agent. Forks, and returns only
// in the child.
void Detach(int listener) {
  if (const pid_t child = fork(); child != 0) _exit(child < 0 ? 1 : 0);
  setsid();
  dup2(STDERR_FILENO, STDOUT_FILENO);
  for (int fd = STDERR_FILENO + 1; fd < listener; ++fd) close(fd);
  closefrom(listener + 1);
}

int Serve(int listener, bool supervised) {
  if (!supervised) Detach(listener);
  // A scheduler signals all of a job's processes, and ranks still need their agent to wind down.
  for (const int number : {SIGINT, SIGTERM, SIGHUP, SIGUSR1, SIGUSR2, SIGPIPE}) {
    std::signal(number, SIG_IGN);
  }
  {
    Agent agent(Fd(listener), Fd(supervised ? STDIN_FILENO : -1));
    agent.Run();
    alarm(10);  // Ends the process if the agent's destructor hangs in a GPU driver.
  }
  // Skips the libraries' exit handlers, which only free what the kernel frees anyway.
  _exit(0);
}

}  // namespace
}  // namespace hvd

int main(int argc, char** argv) {
  if (rlimit files{}; getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
  }
  hvd::GuardAgainstLimits();
  hvd::UseSystemResolver();
  if (const auto exit_code = hvd::RunService(argc == 2 ? argv[1] : "")) return *exit_code;
  const std::array<option, 8> options = {{{"listen-fd", required_argument, nullptr, 'l'},
                                          {"supervised", no_argument, nullptr, 's'},
                                          {"transport", required_argument, nullptr, 't'},
                                          {"fabric", required_argument, nullptr, 'f'},
                                          {"nccl-version", no_argument, nullptr, 'n'},
                                          {"version", no_argument, nullptr, 'v'},
                                          {"help", no_argument, nullptr, 'h'},
                                          {}}};
  int listener = -1;
  bool supervised = false, understood = true;
  for (int flag = 0; (flag = getopt_long(argc, argv, "h", options.data(), nullptr)) != -1;) {
    if (flag == 't') return std::fputs(hvd::ReportTransport(optarg).c_str(), stdout) < 0;
    if (flag == 'f') return std::fputs(hvd::ReportFabric(optarg).c_str(), stdout) < 0;
    if (flag == 'n') return hvd::PrintNcclVersion();
    if (flag == 'v') return std::puts(hvd::kVersion) < 0;
    if (flag == 'h') return std::fputs(hvd::kUsage, stdout) < 0;
    supervised |= flag == 's';
    understood &= flag == 's' || (flag == 'l' && absl::SimpleAtoi(optarg, &listener));
  }
  if (understood && optind == argc && listener > STDERR_FILENO && fcntl(listener, F_GETFD) >= 0) {
    return hvd::Serve(listener, supervised);
  }
  std::fputs(hvd::kUsage, stderr);
  return 2;
}
