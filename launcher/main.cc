// hvdrun. See docs/launching.md.
#include <fcntl.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>

#include "launcher/environment.h"
#include "launcher/flags.h"
#include "launcher/frames.h"
#include "launcher/launch.h"
#include "launcher/options.h"
#include "launcher/python.h"
#include "launcher/supervisor/keeper.h"
#include "proto/types.h"

namespace hvd::launcher {
namespace {

int Misused(const absl::Status& status) {
  std::fprintf(stderr, "hvdrun: %s\nSee hvdrun --help.\n", std::string(status.message()).c_str());
  return 2;
}

int ListHosts(const Options& options) {
  if (options.hosts.empty()) return Misused(absl::InvalidArgumentError("its hosts are not fixed"));
  for (const auto& [name, slots] : options.hosts) std::printf("%s slots=%d\n", name.c_str(), slots);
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
  if (options->exchange_fd) {
    fcntl(*options->exchange_fd, F_SETFD, FD_CLOEXEC);
    prctl(PR_SET_PDEATHSIG, SIGTERM);  // Nobody would want the results.
  }
  return Launch(*options);
}

}  // namespace
}  // namespace hvd::launcher

int main(int argc, char** argv) {
  // A closed standard stream would lend its number to the next descriptor.
  for (int fd = 0; fd < 3; ++fd) {
    if (fcntl(fd, F_GETFD) < 0) open("/dev/null", O_RDWR);
  }
  return hvd::launcher::Main({argv, argv + argc});
}
