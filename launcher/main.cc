// hvdrun. See docs/launching.md.
#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdio>

#include "launcher/job/discovery.h"
#include "launcher/job/launch.h"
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
#include "proto/types.h"

namespace hvd::launcher {
namespace {

int Misused(const absl::Status& status) {
  std::fprintf(stderr, "hvdrun: %s\nSee hvdrun --help.\n", std::string(status.message()).c_str());
  return 2;
}

// A process that speaks only if hvdrun is killed, and so can't.
class LastWord {
 public:
  LastWord() {
    absl::StatusOr<Pipe> life = MakePipe();
    pid_ = life.ok() ? fork() : -1;
    if (pid_ > 0) life_ = std::move(life->writer);
    if (pid_ != 0) return;
    setsid();
    for (const int number : {SIGHUP, SIGINT, SIGTERM}) signal(number, SIG_IGN);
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

int ListHosts(const Options& options) {
  const absl::StatusOr<HostList> hosts =
      options.discovery_script.empty() ? options.hosts : Discovery(options).Wait();
  if (!hosts.ok()) return Misused(hosts.status());
  for (const auto& [name, slots] : *hosts) std::printf("%s slots=%d\n", name.c_str(), slots);
  return 0;
}

int Main(const std::vector<std::string>& words) {
  if (words.size() == 2 && words[1] == kSuperviseFlag) return KeepHost();
  const absl::StatusOr<Arguments> arguments = ParseArguments(words);
  if (!arguments.ok()) return Misused(arguments.status());
  if (arguments->values.contains("help")) return std::fputs(Usage().c_str(), stdout) < 0;
  if (arguments->values.contains("version")) return std::puts(kVersion) < 0;
  if (arguments->values.contains("check-build"))
    return BecomePython("horovod.common.check_build", {});
  const absl::StatusOr<Options> options = MakeOptions(*arguments, OwnEnvironment());
  if (!options.ok()) return Misused(options.status());
  if (arguments->values.contains("list-hosts")) return ListHosts(*options);
  // Each host takes three pipes and a connection. gRPC would wait for ever to accept that
  // connection.
  const int hosts = std::min(static_cast<int>(options->hosts.size()), options->max_size);
  if (const absl::Status spare = RequireSpareDescriptors(24 + 4 * hosts); !spare.ok()) {
    return Misused(spare);
  }
  if (options->exchange_fd) {
    fcntl(*options->exchange_fd, F_SETFD, FD_CLOEXEC);
    prctl(PR_SET_PDEATHSIG, SIGTERM);  // Nobody would want the results.
  }
  const LastWord last_word;
  return Launch(*options);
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
