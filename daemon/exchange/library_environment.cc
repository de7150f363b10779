#include "daemon/exchange/library_environment.h"

#include <unistd.h>

#include <cstdlib>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "backends/fabric/options.h"

namespace hvd {

void AdoptEnvironment(const Hello& hello, const std::string& address) {
  for (const auto& [name, value] : hello.variables) setenv(name.c_str(), value.c_str(), 1);
  // The agent serves the GPUs of all its ranks, each of which may see only its own. A MIG slice,
  // however, is visible only if the variable names it.
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  if (visible && !absl::StrContains(visible, "MIG")) unsetenv("CUDA_VISIBLE_DEVICES");
  // The machine's plugins may belong to another hwloc, and only probe GPUs and displays.
  setenv("HWLOC_PLUGINS_PATH", "", 1);
  // Makes NCCL group ranks into hosts as hvd does.
  setenv("NCCL_HOSTID", absl::StrCat(hello.host, "/", address).c_str(), 0);
  // Between GPUs of one process NCCL would use the windows' own addresses, which only one GPU maps.
  setenv("NCCL_P2P_DIRECT_DISABLE", "1", 0);
  fabric::PrepareEnvironment();
}

}  // namespace hvd
