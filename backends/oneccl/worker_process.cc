#include "backends/oneccl/worker_process.h"

#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <bit>
#include <csignal>
#include <filesystem>
#include <map>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "platform/local_socket.h"
#include "platform/status_macros.h"
#include "platform/tcp.h"

namespace hvd::oneccl {
namespace {

absl::StatusOr<std::string> FindRoot(const OneCclOptions& options) {
  const auto has_library = [](const std::filesystem::path& root) {
    return access((root / "lib/libccl.so.1").c_str(), R_OK) == 0;
  };
  if (!options.root.empty()) {
    if (has_library(options.root)) return options.root;
    return absl::FailedPreconditionError(
        absl::StrCat("CCL_ROOT is ", options.root, ", which has no lib/libccl.so.1"));
  }
  for (std::filesystem::path at = options.worker; at.has_relative_path(); at = at.parent_path()) {
    if (has_library(at)) return at.string();
  }
  return absl::FailedPreconditionError(
      "oneCCL is not installed: run pip install 'oneccl-cpu<2021.17' 'impi-rt<2021.17', or set "
      "CCL_ROOT");
}

// The user's own settings win.
absl::StatusOr<std::vector<std::string>> WorkerEnvironment(const OneCclOptions& options) {
  HVD_ASSIGN_OR_RETURN(const std::string root, FindRoot(options));
  HVD_ASSIGN_OR_RETURN(const std::string interface, InterfaceWithAddress(options.address));
  std::map<std::string, std::string> variables = {
      {"CCL_ATL_TRANSPORT", "ofi"},
      {"CCL_LOG_LEVEL", "error"},
      // An agent is its host's only member, whatever launcher the job has.
      {"CCL_PROCESS_LAUNCHER", "none"},
      {"CCL_LOCAL_RANK", "0"},
      {"CCL_LOCAL_SIZE", "1"},
      // Keeps oneCCL from pinning a spinning thread to a core.
      {"CCL_WORKER_OFFLOAD", "0"},
      {"CCL_YIELD", "sched_yield"},
      {"FI_PROVIDER_PATH", root + "/lib"},
      {"FI_TCP_IFACE", interface},
  };
  for (char** entry = environ; *entry != nullptr; ++entry) {
    auto [name, value] =
        std::pair<std::string, std::string>(absl::StrSplit(*entry, absl::MaxSplits('=', 1)));
    variables[name] = std::move(value);
  }
  variables["CCL_ROOT"] = root;
  std::string& search = variables["LD_LIBRARY_PATH"];
  search = absl::StrCat(root, "/lib", search.empty() ? "" : ":", search);
  // The worker does not name the library, which a manylinux wheel may not do. See tools/stage.py.
  absl::StrAppend(&variables["LD_PRELOAD"], " libccl.so.1");
  std::vector<std::string> environment;
  environment.reserve(variables.size());
  for (const auto& [name, value] : variables) environment.push_back(absl::StrCat(name, "=", value));
  return environment;
}

}  // namespace

absl::StatusOr<std::unique_ptr<WorkerProcess>> WorkerProcess::Start(const OneCclOptions& options,
                                                                    KeyValueStore& store) {
  if (access(options.worker.c_str(), X_OK) != 0) {
    return absl::FailedPreconditionError(absl::StrCat("This hvd was built without oneCCL, so ",
                                                      options.worker,
                                                      " is missing: build it with CCL_ROOT set"));
  }
  HVD_ASSIGN_OR_RETURN(std::vector<std::string> environment, WorkerEnvironment(options));
  std::vector<char*> entries(environment.size() + 1);
  std::ranges::transform(environment, entries.begin(), [](auto& entry) { return entry.data(); });
  std::string program = options.worker;
  const std::array<char*, 2> arguments = {program.data(), nullptr};

  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    return SystemError("Can't make a socket for oneCCL");
  }
  Fd ours(ends[0]);
  const Fd theirs(ends[1]);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, theirs.get(), STDIN_FILENO);
  pid_t pid = 0;
  const int error =
      posix_spawn(&pid, program.c_str(), &actions, nullptr, arguments.data(), entries.data());
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) return SystemError("Can't start " + program, error);
  return std::make_unique<WorkerProcess>(pid, std::move(ours), store);
}

WorkerProcess::~WorkerProcess() {
  kill(pid_, SIGKILL);
  TEMP_FAILURE_RETRY(waitpid(pid_, nullptr, 0));
}

absl::StatusOr<std::byte*> WorkerProcess::Segment(int64_t bytes) {
  if (!segment_ || segment_->bytes() < bytes) {
    const auto rounded = static_cast<int64_t>(std::bit_ceil<uint64_t>(bytes));
    HVD_ASSIGN_OR_RETURN(segment_, SharedMemory::Create(std::max<int64_t>(rounded, 1 << 20)));
    segment_is_new_ = true;
  }
  return segment_->data();
}

absl::Status WorkerProcess::Health() const {
  if (failure_.ok() && aborted_) return absl::AbortedError("oneCCL was aborted");
  return failure_;
}

void WorkerProcess::Abort() {
  aborted_ = true;
  store_.Cancel();
  shutdown(socket_.get(), SHUT_RDWR);  // Wakes a Call(), and makes the worker exit.
}

absl::Status WorkerProcess::Call(Command command, const std::string& prefix) {
  HVD_RETURN_IF_ERROR(Health());
  const absl::Status status = Converse(command, prefix);
  if (!status.ok() && !aborted_) {
    failure_ = absl::UnavailableError(absl::StrCat("oneCCL failed: ", status.message()));
    Abort();
  }
  return status.ok() ? status : Health();
}

absl::Status WorkerProcess::Converse(Command command, const std::string& prefix) {
  const absl::Status ended = absl::UnavailableError("hvd-oneccl has ended; its output says why");
  std::vector<int> fds;
  if (std::exchange(segment_is_new_, false)) {
    fds.push_back(segment_->fd());
    command.segment_bytes = segment_->bytes();
  }
  if (!SendPacket(socket_, {reinterpret_cast<char*>(&command), sizeof(command)}, fds).ok()) {
    return ended;
  }
  for (;;) {
    const absl::StatusOr<Packet> packet = ReceivePacket(socket_);
    if (!packet.ok()) return ended;
    const char kind = packet->bytes[0];
    const std::string text = packet->bytes.substr(1);
    if (kind == kDone) return absl::OkStatus();
    if (kind == kFailed) return absl::UnavailableError(text);
    if (kind == kSet) {
      const size_t end = text.find('\0');
      HVD_RETURN_IF_ERROR(store_.Set(prefix + text.substr(0, end), text.substr(end + 1)));
    } else {
      HVD_ASSIGN_OR_RETURN(const std::string value, store_.Get(prefix + text));
      if (!SendPacket(socket_, kGet + value).ok()) return ended;
    }
  }
}

}  // namespace hvd::oneccl
