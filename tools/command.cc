// The wheel puts a copy of this on PATH for each command. It executes the program of its own name
// in horovod/bin. A Python entry point would add to every launch, and a shell script would drop
// environment variables whose names are not identifiers.
#include <glob.h>
#include <unistd.h>

#include <cstdio>
#include <filesystem>
#include <string>
#include <vector>

#include "proto/types.h"

namespace {

namespace fs = std::filesystem;

std::vector<fs::path> Glob(const char* pattern, const fs::path& folder) {
  std::string escaped;
  for (const char letter : folder.string()) {
    if (letter != '/') escaped += '\\';
    escaped += letter;
  }
  glob_t found{};
  glob((escaped + pattern).c_str(), 0, nullptr, &found);
  std::vector<fs::path> paths(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  globfree(&found);
  return paths;
}

}  // namespace

int main(int, char** argv) {
  const fs::path self = fs::read_symlink("/proc/self/exe");
  const fs::path prefix = self.parent_path().parent_path();
  const fs::path program = self.filename() == "horovodrun" ? "hvdrun" : self.filename();
  std::vector<fs::path> sites = Glob("/lib*/python3*/*-packages", prefix);
  sites.push_back(prefix);  // pip install --target
  for (const fs::path& site : sites) {
    // Several Pythons may share a prefix, each with its own version of hvd.
    const fs::path record = site / ("hvd-" + std::string(hvd::kVersion) + ".dist-info");
    if (access(record.c_str(), F_OK) != 0) continue;
    const fs::path path = site / "horovod/bin" / program;
    execv(path.c_str(), argv);
    std::perror(path.c_str());
    return 126;
  }
  std::fprintf(stderr,
               "%s: hvd %s is not installed under %s. To use this command from another folder, "
               "link to it instead of copying it.\n",
               self.c_str(), hvd::kVersion, prefix.c_str());
  return 127;
}
