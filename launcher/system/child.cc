#include "launcher/system/child.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <thread>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "launcher/system/environment.h"
#include "platform/status_macros.h"

namespace hvd::launcher {
namespace {

constexpr auto kPollPeriod = std::chrono::milliseconds(5);

std::vector<char*> Pointers(const std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  for (const std::string& text : strings) pointers.push_back(const_cast<char*>(text.c_str()));
  pointers.push_back(nullptr);
  return pointers;
}

// Runs after fork() in a process that had threads, so it must not allocate.
void Become(const Program& program, pid_t parent, char** words, char** environment) {
  LeaveTerminalAndGroup();
  prctl(PR_SET_PDEATHSIG, program.signal_on_parent_death);
  if (getppid() != parent) return;
  for (const int number : {SIGHUP, SIGINT, SIGQUIT, SIGPIPE, SIGTERM}) signal(number, SIG_DFL);
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
  const int null = open("/dev/null", O_RDWR | O_CLOEXEC);
  for (int fd = 0; fd < 3; ++fd) dup2(program.stdio[fd] < 0 ? null : program.stdio[fd], fd);
  if (program.inherited_fd >= 0) fcntl(program.inherited_fd, F_SETFD, 0);
  environ = environment;
  execvp(words[0], words);
}

}  // namespace

void LeaveTerminalAndGroup() {
  const Fd terminal(open("/dev/tty", O_RDONLY | O_NONBLOCK | O_CLOEXEC));
  if (!terminal.valid() && errno == ENXIO) {
    setpgid(0, 0);
  } else {
    setsid();
  }
}

absl::StatusOr<pid_t> Spawn(const Program& program) {
  const std::vector<std::string> assignments = Assignments(program.environment);
  std::vector<char*> words = Pointers(program.words);
  std::vector<char*> environment = Pointers(assignments);
  const std::string action = "can't run " + program.words.front();
  HVD_ASSIGN_OR_RETURN(Pipe outcome, MakePipe());
  fcntl(outcome.reader.get(), F_SETFL, 0);
  const pid_t parent = getpid();
  const pid_t pid = fork();
  if (pid < 0) return SystemError(action);
  if (pid == 0) {
    Become(program, parent, words.data(), environment.data());
    const int error = errno;
    _exit(write(outcome.writer.get(), &error, sizeof(error)) > 0 ? 127 : 126);
  }
  outcome.writer.Close();
  int error = 0;
  if (read(outcome.reader.get(), &error, sizeof(error)) <= 0) return pid;
  waitpid(pid, nullptr, 0);
  return SystemError(action, error);
}

absl::Status Execute(const std::vector<std::string>& words, const Variables& environment) {
  const std::vector<std::string> assignments = Assignments(environment);
  std::vector<char*> entries = Pointers(assignments);
  char** const own = std::exchange(environ, entries.data());
  execvp(words[0].c_str(), Pointers(words).data());
  environ = own;
  return SystemError("can't run " + words[0]);
}

bool IsOnPath(const std::string& program, const Variables& environment) {
  const std::vector<std::string> folders = absl::StrSplit(Lookup(environment, "PATH"), ':');
  return std::ranges::any_of(folders, [&](const std::string& folder) {
    return access(absl::StrCat(folder, "/", program).c_str(), X_OK) == 0;
  });
}

absl::StatusOr<Pipe> MakePipe() {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) return SystemError("can't make a pipe");
  fcntl(ends[0], F_SETFL, O_NONBLOCK);
  return Pipe{Fd(ends[0]), Fd(ends[1])};
}

Fd FileInMemory(absl::string_view contents) {
  Fd file(memfd_create("hvdrun", MFD_CLOEXEC));
  WriteAll(file.get(), contents);
  lseek(file.get(), 0, SEEK_SET);
  return file;
}

std::string Contents(int file) {
  std::string text(std::max<off_t>(lseek(file, 0, SEEK_END), 0), '\0');
  text.resize(std::max<ssize_t>(pread(file, text.data(), text.size(), 0), 0));
  return text;
}

bool ReadSome(const Fd& fd, std::string& text) {
  std::array<char, 1 << 16> buffer;
  const ssize_t length = read(fd.get(), buffer.data(), buffer.size());
  if (length > 0) text.append(buffer.data(), length);
  return length > 0 || (length < 0 && (errno == EAGAIN || errno == EINTR));
}

bool WriteAll(int fd, absl::string_view bytes) {
  while (!bytes.empty()) {
    if (const ssize_t length = write(fd, bytes.data(), bytes.size()); length >= 0) {
      bytes.remove_prefix(length);
    } else if (errno == EAGAIN) {
      pollfd room{.fd = fd, .events = POLLOUT};
      poll(&room, 1, -1);
    } else if (errno != EINTR) {
      return false;
    }
  }
  return true;
}

Fd CatchSignals() {
  signal(SIGPIPE, SIG_IGN);
  signal(SIGCHLD, SIG_DFL);
  sigset_t caught;
  sigemptyset(&caught);
  for (const int number : {SIGCHLD, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH}) {
    sigaddset(&caught, number);
  }
  struct sigaction hangup {};
  sigaction(SIGHUP, nullptr, &hangup);
  if (hangup.sa_handler != SIG_IGN) sigaddset(&caught, SIGHUP);
  sigprocmask(SIG_BLOCK, &caught, nullptr);
  return Fd(signalfd(-1, &caught, SFD_CLOEXEC | SFD_NONBLOCK));
}

int NextSignal(const Fd& signals) {
  signalfd_siginfo info{};
  return read(signals.get(), &info, sizeof(info)) > 0 ? static_cast<int>(info.ssi_signo) : 0;
}

void AdoptOrphans() { prctl(PR_SET_CHILD_SUBREAPER, 1); }

std::vector<pid_t> Descendants() {
  std::multimap<pid_t, pid_t> children;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc", ignored)) {
    pid_t pid = 0;
    if (!absl::SimpleAtoi(entry.path().filename().string(), &pid)) continue;
    std::string stat;
    ReadSome(Fd(open((entry.path() / "stat").c_str(), O_RDONLY | O_CLOEXEC)), stat);
    // After the name, which may hold anything, come the state and the parent.
    const std::vector<std::string> fields =
        absl::StrSplit(stat.substr(stat.rfind(')') + 1), absl::MaxSplits(' ', 3));
    pid_t parent = 0;
    if (fields.size() > 2 && absl::SimpleAtoi(fields[2], &parent)) children.emplace(parent, pid);
  }
  std::vector<pid_t> found = {getpid()};
  for (size_t i = 0; i < found.size(); ++i) {
    while (const auto child = children.extract(found[i])) found.push_back(child.mapped());
  }
  found.erase(found.begin());
  return found;
}

void KillDescendants() {
  // A process that is stuck in the kernel, or is another user's, must not hold this one for ever.
  for (const auto deadline = Clock::now() + kTerminationGrace; Clock::now() < deadline;) {
    const pid_t collected = waitpid(-1, nullptr, WNOHANG);
    if (collected < 0) return;
    if (collected > 0) continue;
    for (const pid_t pid : Descendants()) kill(pid, SIGKILL);
    std::this_thread::sleep_for(kPollPeriod);
  }
}

Errand::Errand(const std::vector<std::string>& words, const Variables& environment,
               Clock::duration timeout, absl::string_view input)
    : stdio_{FileInMemory(input), FileInMemory(""), FileInMemory("")},
      deadline_(Clock::now() + timeout) {
  pid_ = Spawn({words, environment, {stdio_[0].get(), stdio_[1].get(), stdio_[2].get()}});
}

Errand::~Errand() {
  if (!pid_.ok()) return;
  kill(-*pid_, SIGKILL);
  waitpid(*pid_, nullptr, 0);
}

std::optional<absl::StatusOr<std::string>> Errand::Poll() {
  if (!pid_.ok()) return pid_.status();
  int status = 0;
  if (waitpid(*pid_, &status, WNOHANG) == 0) {
    if (Clock::now() < deadline_) return std::nullopt;
    return absl::DeadlineExceededError("it did not end in time");
  }
  pid_ = absl::FailedPreconditionError("it has ended");
  if (status == 0) return Contents(stdio_[1].get());
  const std::string complaint(absl::StripAsciiWhitespace(Contents(stdio_[2].get())));
  return absl::UnknownError(
      absl::StrCat("it ", DescribeExit(status), complaint.empty() ? "" : ": ", complaint));
}

absl::StatusOr<std::string> Errand::Wait() {
  while (true) {
    if (auto result = Poll()) return *std::move(result);
    std::this_thread::sleep_for(kPollPeriod);
  }
}

}  // namespace hvd::launcher
