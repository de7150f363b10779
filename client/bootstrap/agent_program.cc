#include "client/bootstrap/agent_program.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <map>

#include "platform/process.h"
#include "platform/settings.h"
#include "platform/status_macros.h"

namespace hvd {
namespace {

constexpr int kListenFd = 3;

struct Pipe {
  Fd reader, writer;
};

absl::StatusOr<Pipe> MakePipe(int flags) {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC | flags) != 0) return SystemError("can't make a pipe");
  return Pipe{Fd(ends[0]), Fd(ends[1])};
}

std::string AgentPath() {
  return Setting("HVD_AGENT", FolderOf(reinterpret_cast<void*>(&AgentPath)) + "/../bin/hvd-agent");
}

// `passed` maps each descriptor number in the child to a descriptor of this process.
absl::StatusOr<pid_t> Spawn(std::vector<const char*> arguments, const std::map<int, int>& passed,
                            char* const* environment) {
  const std::string path = AgentPath();
  arguments.insert(arguments.begin(), path.c_str());
  arguments.push_back(nullptr);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  for (const auto& [number, fd] : passed) posix_spawn_file_actions_adddup2(&actions, fd, number);
  if (!passed.contains(STDIN_FILENO)) {
    posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  }
  pid_t pid = 0;
  const int error = posix_spawn(&pid, path.c_str(), &actions, nullptr,
                                const_cast<char**>(arguments.data()), environment);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) return SystemError("can't start " + path, error);
  return pid;
}

absl::Status Wait(pid_t pid) {
  int status = 0;
  TEMP_FAILURE_RETRY(waitpid(pid, &status, 0));
  if (status != 0) return absl::UnavailableError(AgentPath() + " failed at its start");
  return absl::OkStatus();
}

std::string ReadOnce(const Fd& pipe) {
  std::string text(256, '\0');
  text.resize(std::max<ssize_t>(TEMP_FAILURE_RETRY(read(pipe.get(), text.data(), text.size())), 0));
  return text;
}

}  // namespace

absl::Status StartAgent(const Fd& listener) {
  HVD_ASSIGN_OR_RETURN(const pid_t pid,
                       Spawn({"--listen-fd", "3"}, {{kListenFd, listener.get()}}, environ));
  return Wait(pid);
}

absl::Status StartRendezvous(const Fd& office, const std::vector<std::string>& assignments) {
  std::vector<char*> environment;
  for (const std::string& entry : assignments)
    environment.push_back(const_cast<char*>(entry.c_str()));
  environment.push_back(nullptr);
  HVD_ASSIGN_OR_RETURN(Pipe answer, MakePipe(0));
  HVD_ASSIGN_OR_RETURN(
      const pid_t pid,
      Spawn({"--serve-ranks"}, {{STDIN_FILENO, office.get()}, {STDOUT_FILENO, answer.writer.get()}},
            environment.data()));
  answer.writer.Close();
  if (ReadOnce(answer.reader).empty()) {
    Wait(pid).IgnoreError();
    return absl::UnavailableError("the rendezvous did not start");
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> AskAgentProgram(const char* argument) {
  HVD_ASSIGN_OR_RETURN(const Pipe answer, MakePipe(O_NONBLOCK));
  HVD_ASSIGN_OR_RETURN(const pid_t pid,
                       Spawn({argument}, {{STDOUT_FILENO, answer.writer.get()}}, environ));
  HVD_RETURN_IF_ERROR(Wait(pid));
  return ReadOnce(answer.reader);
}

}  // namespace hvd
