// hvdrun. See docs/launching.md.
#include <fcntl.h>
#include <unistd.h>

#include <cstdio>
#include <filesystem>

#include "absl/strings/match.h"
#include "launcher/environment.h"
#include "launcher/flags.h"
#include "launcher/frames.h"
#include "launcher/launch.h"
#include "launcher/options.h"
#include "launcher/supervisor/keeper.h"
#include "proto/types.h"

namespace hvd::launcher {
namespace {

int Misused(const absl::Status& status) {
  std::fprintf(stderr, "hvdrun: %s\nSee hvdrun --help.\n", std::string(status.message()).c_str());
  return 2;
}

// Asks the Python that this program was installed for, or else the one on PATH.
int CheckBuild() {
  namespace fs = std::filesystem;
  std::error_code ignored;
  // <prefix>/lib/python3.N/site-packages/horovod/bin/hvdrun
  const fs::path version = (fs::read_symlink("/proc/self/exe", ignored) / "../../../..")
                               .lexically_normal()
                               .parent_path();
  const fs::path own = version.parent_path().parent_path() / "bin" / version.filename();
  const bool installed =
      absl::StartsWith(version.filename().string(), "python3") && fs::exists(own, ignored);
  const char* python = installed ? own.c_str() : "python3";
  execlp(python, python, "-m", "horovod.common.check_build", nullptr);
  std::perror(python);
  return 1;
}

int Main(const std::vector<std::string>& words) {
  if (words.size() == 2 && words[1] == kSuperviseFlag) return KeepHost();
  const absl::StatusOr<Arguments> arguments = ParseArguments(words);
  if (!arguments.ok()) return Misused(arguments.status());
  if (arguments->values.contains("help")) return std::fputs(Usage().c_str(), stdout) < 0;
  if (arguments->values.contains("version")) return std::puts(kVersion) < 0;
  if (arguments->values.contains("check-build")) return CheckBuild();
  const absl::StatusOr<Options> options = MakeOptions(*arguments, OwnEnvironment());
  return options.ok() ? Launch(*options) : Misused(options.status());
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
