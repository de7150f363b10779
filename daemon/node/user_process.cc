#include "daemon/node/user_process.h"

#include <fcntl.h>
#include <grp.h>
#include <linux/capability.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include <array>
#include <climits>
#include <csignal>

#include "absl/strings/str_cat.h"
#include "platform/local_socket.h"
#include "platform/process.h"
#include "platform/status_macros.h"

namespace hvd {
namespace {

constexpr int kListenFd = 3;
constexpr int kOutcomeFd = 4;

struct Identity {
  ucred ids;
  std::vector<gid_t> groups;
};

absl::StatusOr<Identity> Identify(const Fd& caller) {
  HVD_ASSIGN_OR_RETURN(const ucred ids, PeerOf(caller));
  std::vector<gid_t> groups(NGROUPS_MAX);
  socklen_t bytes = groups.size() * sizeof(gid_t);
  if (getsockopt(caller.get(), SOL_SOCKET, SO_PEERGROUPS, groups.data(), &bytes) != 0) {
    return SystemError("can't read the caller's groups");
  }
  groups.resize(bytes / sizeof(gid_t));
  return Identity{ids, std::move(groups)};
}

// This function and Arrange() run after fork() in a process that had threads, so they must not
// allocate.
bool Become(const Identity& user) {
  const auto& [pid, uid, gid] = user.ids;
  // A change of uid drops capabilities only if it is from root.
  __user_cap_header_struct header{.version = _LINUX_CAPABILITY_VERSION_3, .pid = 0};
  std::array<__user_cap_data_struct, _LINUX_CAPABILITY_U32S_3> none{};
  return setgroups(user.groups.size(), user.groups.data()) == 0 && setresgid(gid, gid, gid) == 0 &&
         setresuid(uid, uid, uid) == 0 && syscall(SYS_capset, &header, none.data()) == 0 &&
         prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0;
}

// Leaves the process with these descriptors alone, numbered from 0.
void Arrange(std::array<int, kOutcomeFd + 1> fds) {
  for (int& fd : fds) fd = fcntl(fd, F_DUPFD, fds.size());
  for (int number = 0; number < fds.size(); ++number) dup2(fds[number], number);
  closefrom(fds.size());
  fcntl(kOutcomeFd, F_SETFD, FD_CLOEXEC);
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
  signal(SIGCHLD, SIG_DFL);
}

}  // namespace

absl::Status StartAgentFor(const Fd& caller, const AgentRequest& request, const Fd& listener,
                           const Fd& log) {
  HVD_ASSIGN_OR_RETURN(const Identity user, Identify(caller));
  if (user.ids.uid == 0 || user.ids.uid == geteuid()) {
    return absl::UnimplementedError("an agent with that uid would have the service's rights");
  }
  const std::string path = FolderOf(reinterpret_cast<const void*>(&Become)) + "/hvd-agent";
  const std::string listen_fd = absl::StrCat(kListenFd);
  const std::array<const char*, 4> words = {path.c_str(), "--listen-fd", listen_fd.c_str(),
                                            nullptr};
  std::vector<std::string> assignments;
  for (const auto& [name, value] : request.variables) assignments.push_back(name + "=" + value);
  std::vector<const char*> environment;
  for (const std::string& assignment : assignments) environment.push_back(assignment.c_str());
  environment.push_back(nullptr);

  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) return SystemError("can't make a pipe");
  const Fd outcome(ends[0]);
  Fd report(ends[1]);
  const Fd null(open("/dev/null", O_RDWR | O_CLOEXEC));
  const pid_t pid = fork();
  if (pid < 0) return SystemError("can't start a process");
  if (pid == 0) {
    Arrange({null.get(), null.get(), log.get(), listener.get(), report.get()});
    // The rank's folder may exist only in its container.
    if (Become(user) && (chdir(request.directory.c_str()) == 0 || chdir("/") == 0)) {
      execve(words[0], const_cast<char**>(words.data()), const_cast<char**>(environment.data()));
    }
    const int error = errno;
    _exit(write(kOutcomeFd, &error, sizeof(error)) > 0 ? 127 : 126);
  }
  report.Close();
  int error = 0;
  if (TEMP_FAILURE_RETRY(read(outcome.get(), &error, sizeof(error))) <= 0) return absl::OkStatus();
  return SystemError(absl::StrCat("can't run ", path, " as uid ", user.ids.uid), error);
}

}  // namespace hvd
