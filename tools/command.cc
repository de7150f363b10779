// The wheel puts a copy of this on PATH for each command. It executes the program of its own name
// in horovod/bin. A Python entry point would add to every launch, and a shell script would drop
// environment variables whose names are not identifiers.
//
// It lies outside the package and can't find libhvd_compat.so, so it must do without
// std::filesystem.
#include <glob.h>
#include <unistd.h>

#include <array>
#include <climits>
#include <cstdio>
#include <string>

#include "proto/types.h"

namespace {

std::string ParentOf(const std::string& path) { return path.substr(0, path.rfind('/')); }

std::string EscapedForGlob(const std::string& path) {
  std::string escaped;
  for (const char letter : path) {
    if (letter != '/') escaped += '\\';
    escaped += letter;
  }
  return escaped;
}

}  // namespace

int main(int, char** argv) {
  std::array<char, PATH_MAX + 1> link{};
  const std::string self = readlink("/proc/self/exe", link.data(), PATH_MAX) > 0 ? link.data() : "";
  const std::string prefix = ParentOf(ParentOf(self));
  const std::string name = self.substr(self.rfind('/') + 1);
  // Several Pythons may share a prefix, each with its own version of hvd. The second pattern is for
  // pip install --target.
  for (const char* site : {"/lib*/python3*/*-packages", ""}) {
    const std::string record =
        EscapedForGlob(prefix) + site + "/hvd-" + hvd::kVersion + ".dist-info";
    glob_t found{};
    if (glob(record.c_str(), 0, nullptr, &found) != 0) continue;
    const std::string path =
        ParentOf(found.gl_pathv[0]) + "/horovod/bin/" + (name == "horovodrun" ? "hvdrun" : name);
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
