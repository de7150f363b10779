#include "launcher/supervisor/mps.h"

#include <sys/stat.h>

#include <cstdlib>
#include <filesystem>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "launcher/system/child.h"
#include "launcher/system/environment.h"

namespace hvd::launcher {
namespace {

constexpr char kControl[] = "nvidia-cuda-mps-control";
constexpr auto kStartTimeout = std::chrono::seconds(20);
constexpr auto kQuitTimeout = std::chrono::seconds(4);
// The daemon's sockets are in the folder, and a socket's path has at most 107 bytes.
constexpr size_t kMaxParentBytes = 50;

// Clients number the daemon's GPUs from 0. UUIDs stay as they are.
std::string Renumber(const std::string& visible) {
  std::vector<std::string> devices = absl::StrSplit(visible, ',');
  for (size_t i = 0; i < devices.size(); ++i) {
    if (unsigned index = 0; absl::SimpleAtoi(devices[i], &index)) devices[i] = absl::StrCat(i);
  }
  return absl::StrJoin(devices, ",");
}

}  // namespace

absl::Status Mps::Start(Variables& environment) {
  std::string parent = Lookup(environment, "TMPDIR");
  if (parent.empty() || parent.size() > kMaxParentBytes) parent = "/tmp";
  std::string folder = std::filesystem::absolute(parent) / "hvd-mps-XXXXXX";
  if (mkdtemp(folder.data()) == nullptr) return SystemError("can't make a folder in " + parent);
  folder_ = folder;
  for (const auto& [variable, name] :
       {std::pair{"CUDA_MPS_PIPE_DIRECTORY", "/pipe"}, {"CUDA_MPS_LOG_DIRECTORY", "/log"}}) {
    mkdir((environment[variable] = folder + name).c_str(), 0700);
  }
  environment_ = environment;
  const auto started = Errand({kControl, "-d"}, environment_, kStartTimeout).Wait();
  if (!started.ok()) {
    return absl::UnavailableError(
        absl::StrCat("the MPS daemon did not start: ", started.status().message()));
  }
  running_ = true;
  if (const auto visible = environment.find("CUDA_VISIBLE_DEVICES"); visible != environment.end()) {
    visible->second = Renumber(visible->second);
  }
  return absl::OkStatus();
}

void Mps::Quit() {
  // A daemon that ignores this request is killed with the other descendants.
  if (running_) Errand({kControl}, environment_, kQuitTimeout, "quit\n").Wait().IgnoreError();
}

void Mps::RemoveFolder() {
  std::error_code ignored;
  if (!folder_.empty()) std::filesystem::remove_all(folder_, ignored);
}

}  // namespace hvd::launcher
