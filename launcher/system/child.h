// Starting, watching and ending the processes below this one.
#ifndef HVD_LAUNCHER_SYSTEM_CHILD_H_
#define HVD_LAUNCHER_SYSTEM_CHILD_H_

#include <sys/types.h>

#include <array>
#include <chrono>
#include <csignal>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "platform/fd.h"
#include "platform/process.h"
#include "rendezvous/generation.h"

namespace hvd::launcher {

using Clock = std::chrono::steady_clock;

// Between SIGTERM and SIGKILL, where hvdrun itself has decided to stop processes.
inline constexpr auto kTerminationGrace = std::chrono::seconds(5);

struct Program {
  std::vector<std::string> words;  // The first word is looked for on the PATH of `environment`.
  Variables environment;
  std::array<int, 3> stdio = {-1, -1, -1};  // -1 is /dev/null.
  int inherited_fd = -1;
  int signal_on_parent_death = SIGKILL;
};

// Makes a forked child lead a process group that has no terminal. It starts a session only if that
// takes one: Linux may schedule each session as a unit (autogroup), and a rank that yields its
// processor then gives it to no process of another session.
void LeaveTerminalAndGroup();

// The child calls LeaveTerminalAndGroup(), and has default signals. Call it on the main thread.
absl::StatusOr<pid_t> Spawn(const Program& program);

// Replaces this process. Returns only if that fails.
absl::Status Execute(const std::vector<std::string>& words, const Variables& environment);
bool IsOnPath(const std::string& program, const Variables& environment);

struct Pipe {
  Fd reader;  // Does not block.
  Fd writer;
};
absl::StatusOr<Pipe> MakePipe();

// A file with these contents, positioned at its start.
Fd FileInMemory(absl::string_view contents);
// All of a file, wherever its position is.
std::string Contents(int file);

// Appends one read's worth. False at the end of the stream.
bool ReadSome(const Fd& fd, std::string& text);
// False if the reader has gone.
bool WriteAll(int fd, absl::string_view bytes);

// Blocks SIGCHLD, SIGWINCH and the signals that users send, which then arrive through the result.
// SIGHUP stays ignored if it is, as under nohup. Call it before any thread starts.
Fd CatchSignals();
// Whether the signal is for the ranks' own use, and no request to stop.
inline bool IsForPrograms(int number) { return number == SIGUSR1 || number == SIGUSR2; }
// 0 if no signal is pending.
int NextSignal(const Fd& signals);

// Makes orphans among the descendants children of this process, so that none gets away.
void AdoptOrphans();
std::vector<pid_t> Descendants();
// Returns when all have been killed and collected.
void KillDescendants();

// A short program whose output is wanted. Destruction kills it.
class Errand {
 public:
  Errand(const std::vector<std::string>& words, const Variables& environment,
         Clock::duration timeout, absl::string_view input = "");
  Errand(const Errand&) = delete;
  Errand& operator=(const Errand&) = delete;
  ~Errand();

  // Once it has ended: its standard output, or an error with its standard error.
  std::optional<absl::StatusOr<std::string>> Poll();
  absl::StatusOr<std::string> Wait();

 private:
  // Files in memory and not pipes, because a daemon that the program starts would hold a pipe open.
  std::array<Fd, 3> stdio_;
  Clock::time_point deadline_;
  absl::StatusOr<pid_t> pid_;
};

}  // namespace hvd::launcher

#endif  // HVD_LAUNCHER_SYSTEM_CHILD_H_
