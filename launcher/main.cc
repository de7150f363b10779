// hvdrun. See docs/launching.md.
#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <csignal>
#include <cstdio>

#include "launcher/job/discovery.h"
#include "launcher/job/launch.h"
#include "launcher/job/mpirun.h"
#include "launcher/job/outcome.h"
#include "launcher/job/steer.h"
#include "launcher/options/flags.h"
#include "launcher/options/options.h"
#include "launcher/supervisor/keeper.h"
#include "launcher/system/child.h"
#include "launcher/system/environment.h"
#include "launcher/system/frames.h"
#include "launcher/system/output.h"
#include "launcher/system/python.h"
#include "platform/limit_guard.h"
#include "platform/resource_limits.h"
#include "platform/settings.h"
#include "proto/types.h"

namespace hvd::launcher {
namespace {

int ExitCodeOf(const absl::Status& status) {
  if (!status.ok()) std::fprintf(stderr, "hvdrun: %s\n", std::string(status.message()).c_str());
  return status.ok() ? 0 : 1;
}

int Misused(const absl::Status& status, wire::JobOutcome& outcome) {
  outcome.set_result(wire::JobOutcome::MISUSED);
  outcome.set_report(std::string(status.message()));
  std::fprintf(stderr, "hvdrun: %s\nSee hvdrun --help.\n", std::string(status.message()).c_str());
  return 2;
}

// A child process that tells the user when hvdrun has been killed, which hvdrun itself can't do.
class LastWord {
 public:
  LastWord() {
    absl::StatusOr<Pipe> life = MakePipe();
    pid_ = life.ok() ? fork() : -1;
    if (pid_ > 0) life_ = std::move(life->writer);
    if (pid_ != 0) return;
    setsid();
    for (const int number : {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2}) {
      signal(number, SIG_IGN);
    }
    life->writer.Close();
    for (pollfd end{.fd = life->reader.get(), .events = POLLIN}; poll(&end, 1, -1) <= 0;) {
    }
    WriteAll(STDERR_FILENO, "hvdrun: the launcher was killed; each host now stops its ranks\n");
    _exit(0);
  }
  LastWord(const LastWord&) = delete;
  LastWord& operator=(const LastWord&) = delete;
  ~LastWord() {
    if (pid_ < 0) return;
    kill(pid_, SIGKILL);
    waitpid(pid_, nullptr, 0);
  }

 private:
  pid_t pid_ = -1;
  Fd life_;
};

int ListHosts(const Options& options, wire::JobOutcome& outcome) {
  const absl::StatusOr<HostList> hosts =
      options.discovery_script.empty() ? options.hosts : Discovery(options).Wait();
  if (!hosts.ok()) return Misused(hosts.status(), outcome);
  for (const auto& [name, slots] : *hosts) std::printf("%s slots=%d\n", name.c_str(), slots);
  return 0;
}

int RunCommandLine(const std::vector<std::string>& words, wire::JobOutcome& outcome) {
  const absl::StatusOr<Arguments> arguments = ParseArguments(words);
  if (!arguments.ok()) return Misused(arguments.status(), outcome);
  if (arguments->values.contains("help")) return std::fputs(Usage().c_str(), stdout) < 0;
  if (arguments->values.contains("version")) return std::puts(kVersion) < 0;
  if (arguments->values.contains("check-build"))
    return BecomePython("horovod.common.check_build", {});
  const absl::StatusOr<Options> options = MakeOptions(*arguments, OwnEnvironment());
  if (!options.ok()) return Misused(options.status(), outcome);
  if (arguments->values.contains("list-hosts")) return ListHosts(*options, outcome);
  if (options->through_mpirun) return ExitCodeOf(BecomeMpirun(*options));
  const absl::StatusOr<double> time_scale = TimeScale(options->environment);
  if (!time_scale.ok()) return Misused(time_scale.status(), outcome);
  // Each host takes three pipes and a connection. gRPC would wait for ever to accept that
  // connection.
  const int hosts = std::min(static_cast<int>(options->hosts.size()), options->max_size);
  if (const absl::Status spare = RequireSpareDescriptors(24 + 4 * hosts); !spare.ok()) {
    outcome.set_result(wire::JobOutcome::FAILED);
    outcome.set_report(std::string(spare.message()));
    return ExitCodeOf(spare);
  }
  if (options->exchange_fd) {
    fcntl(*options->exchange_fd, F_SETFD, FD_CLOEXEC);
    prctl(PR_SET_PDEATHSIG, SIGTERM);  // The job is of no use once its caller has gone.
  }
  const LastWord last_word;
  return Launch(*options, *time_scale, outcome);
}

int Main(const std::vector<std::string>& words) {
  const std::string mode = words.size() == 2 ? words[1] : "";
  if (mode == kSuperviseFlag) return KeepHost();
  if (mode == kPlaceFlag) return ExitCodeOf(PlaceForDriver());
  if (mode == kSteerFlag) return ExitCodeOf(SteerForDriver());

  // A variable and not a flag, so that it is known even when the flags can't be parsed.
  const int outcome_fd = NumberSetting("HVD_OUTCOME_FD", 0, INT_MAX).value_or(-1);
  unsetenv("HVD_OUTCOME_FD");
  if (outcome_fd >= 0) fcntl(outcome_fd, F_SETFD, FD_CLOEXEC);
  wire::JobOutcome outcome;
  const int exit_code = RunCommandLine(words, outcome);
  if (outcome_fd >= 0) WriteJsonLine(outcome_fd, outcome);
  return exit_code;
}

}  // namespace
}  // namespace hvd::launcher

int main(int argc, char** argv) {
  // A closed standard stream would lend its number to the next descriptor.
  for (int fd = 0; fd < 3; ++fd) {
    if (fcntl(fd, F_GETFD) < 0) open("/dev/null", O_RDWR);
  }
  hvd::GuardAgainstLimits();
  return hvd::launcher::FlushOutput("hvdrun", hvd::launcher::Main({argv, argv + argc}));
}
