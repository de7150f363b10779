#include "launcher/system/python.h"

#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <filesystem>

namespace hvd::launcher {

std::string OwnPython() {
  namespace fs = std::filesystem;
  std::error_code ignored;
  // <prefix>/lib/python3.N/site-packages/horovod/bin/hvdrun, or
  // <checkout>/plugins/horovod/bin/hvdrun
  const fs::path above = (fs::read_symlink("/proc/self/exe", ignored) / "../../../..")
                             .lexically_normal()
                             .parent_path();
  const fs::path own = above.filename().string().starts_with("python3")
                           ? above.parent_path().parent_path() / "bin" / above.filename()
                           : above / ".venv/bin/python";
  return fs::exists(own, ignored) ? own.string() : "python3";
}

int BecomePython(const char* module, const std::vector<std::string>& arguments) {
  const std::string python = OwnPython();
  std::vector<const char*> words = {python.c_str(), "-m", module};
  for (const std::string& argument : arguments) words.push_back(argument.c_str());
  words.push_back(nullptr);
  // From Python 3.11 on, this keeps the user's own statistics.py from hiding the library's.
  setenv("PYTHONSAFEPATH", "1", /*overwrite=*/0);
  execvp(words[0], const_cast<char**>(words.data()));
  std::perror(words[0]);
  return 1;
}

}  // namespace hvd::launcher
