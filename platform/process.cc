#include "platform/process.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <array>
#include <cstring>
#include <filesystem>
#include <optional>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace hvd {
namespace {

// The fields of /proc/<pid>/stat from the third, which is the state. Empty if the process is gone.
std::vector<std::string> ReadStat(pid_t pid) {
  const Fd file(open(absl::StrCat("/proc/", pid, "/stat").c_str(), O_RDONLY | O_CLOEXEC));
  std::array<char, 2048> buffer;
  const ssize_t length = read(file.get(), buffer.data(), buffer.size());
  if (length <= 0) return {};
  const absl::string_view text(buffer.data(), length);
  return absl::StrSplit(text.substr(text.rfind(')') + 1), absl::ByAnyChar(" \n"),
                        absl::SkipEmpty());
}

// Works only for a zombie, whose parent has not yet waited for it.
std::optional<int> WaitStatusFromProc(pid_t pid) {
  constexpr size_t kFlags = 9 - 3, kExitCode = 52 - 3;
  constexpr unsigned kExiting = 4;
  const std::vector<std::string> fields = ReadStat(pid);
  unsigned flags = 0;
  int status = 0;
  if (fields.size() > kExitCode && absl::SimpleAtoi(fields[kFlags], &flags) && (flags & kExiting) &&
      absl::SimpleAtoi(fields[kExitCode], &status)) {
    return status;
  }
  return std::nullopt;
}

// Works once the parent has waited for the process, from Linux 6.15. PIDFD_GET_INFO is spelled out
// because the build's headers may predate it.
std::optional<int> WaitStatusFromPidfd(const Fd& pidfd) {
  constexpr uint64_t kInfoExit = 1 << 3;
  struct Info {
    uint64_t mask = kInfoExit;
    uint64_t cgroup = 0;
    uint32_t ids[11] = {};
    int32_t exit_code = 0;
  } info;
  if (ioctl(pidfd.get(), _IOWR(0xFF, 11, Info), &info) == 0 && (info.mask & kInfoExit)) {
    return info.exit_code;
  }
  return std::nullopt;
}

}  // namespace

WatchedProcess::WatchedProcess(pid_t pid)
    : pid_(pid), pidfd_(static_cast<int>(syscall(SYS_pidfd_open, pid, 0))) {}

WatchedProcess::State WatchedProcess::state() const {
  if (pid_ == 0) return State::kRunning;  // It is in another PID namespace.
  const std::vector<std::string> fields = ReadStat(pid_);
  if (fields.empty()) return kill(pid_, 0) == 0 ? State::kRunning : State::kEnded;
  if (fields[0] == "Z" || fields[0] == "X") return State::kEnded;
  return fields[0] == "T" ? State::kStopped : State::kRunning;
}

std::optional<int> WatchedProcess::wait_status() const {
  const std::optional<int> status = WaitStatusFromProc(pid_);
  return status ? status : WaitStatusFromPidfd(pidfd_);
}

std::string WatchedProcess::DescribeEnd() const {
  const std::optional<int> status = wait_status();
  return status ? DescribeExit(*status) : "";
}

std::string DescribeExit(int wait_status) {
  if (!WIFSIGNALED(wait_status)) return absl::StrCat("exited with code ", WEXITSTATUS(wait_status));
  const int number = WTERMSIG(wait_status);
  const char* name = sigabbrev_np(number);
  return absl::StrCat("was killed by SIG", name ? name : "RT", " (code ", 128 + number, ")");
}

std::vector<int> AllowedCpus() {
  cpu_set_t set;
  CPU_ZERO(&set);
  sched_getaffinity(0, sizeof(set), &set);
  std::vector<int> cpus;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &set)) cpus.push_back(cpu);
  }
  return cpus;
}

void AllowCpus(std::span<const int> cpus) {
  cpu_set_t set;
  CPU_ZERO(&set);
  for (const int cpu : cpus) CPU_SET(cpu, &set);
  sched_setaffinity(0, sizeof(set), &set);
}

std::string FolderOf(const void* address) {
  Dl_info info{};
  link_map* object = nullptr;
  dladdr1(address, &info, reinterpret_cast<void**>(&object), RTLD_DL_LINKMAP);
  // The dynamic loader gives the main program an empty name.
  const char* path = object && *object->l_name ? object->l_name : "/proc/self/exe";
  std::error_code ignored;
  return std::filesystem::canonical(path, ignored).parent_path();
}

}  // namespace hvd
