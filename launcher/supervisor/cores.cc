#include "launcher/supervisor/cores.h"

#include <algorithm>
#include <fstream>
#include <set>

#include "absl/strings/str_cat.h"
#include "platform/process.h"

namespace hvd::launcher {

int CountCores() {
  std::set<std::string> cores;
  for (const int cpu : AllowedCpus()) {
    std::string siblings = absl::StrCat(cpu);
    std::ifstream(
        absl::StrCat("/sys/devices/system/cpu/cpu", cpu, "/topology/thread_siblings_list")) >>
        siblings;
    cores.insert(siblings);
  }
  auto count = static_cast<int64_t>(cores.size());
  int64_t quota = 0;
  int64_t period = 0;
  if (std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period && period > 0) {
    count = std::min(count, quota / period);
  }
  return static_cast<int>(std::max<int64_t>(count, 1));
}

}  // namespace hvd::launcher
