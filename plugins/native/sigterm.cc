#include "plugins/native/sigterm.h"

#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>

namespace hvd::python {
namespace {

struct Route {
  std::atomic<pid_t> rank{0};
  std::atomic<pid_t> supervisor{0};
  std::atomic<int> pipe{-1};
};

// Global, because a signal handler takes no context argument.
Route& TheRoute() {
  static constinit Route route;
  return route;
}

void OnSigterm(int /*number*/, siginfo_t* info, void* /*context*/) {
  const int saved_errno = errno;
  const Route& route = TheRoute();
  if (getpid() != route.rank) DieOfSigterm();  // A forked child.
  const bool forwarded = route.supervisor != 0 && info->si_pid != route.supervisor &&
                         kill(route.supervisor, SIGTERM) == 0;
  const bool announced = route.pipe >= 0 && write(route.pipe, forwarded ? "F" : "T", 1) == 1;
  if (!forwarded && !announced) DieOfSigterm();
  errno = saved_errno;
}

void HandleSigterm() {
  struct sigaction action {};
  if (sigaction(SIGTERM, nullptr, &action) != 0 || action.sa_handler != SIG_DFL) return;
  TheRoute().rank = getpid();
  action.sa_sigaction = &OnSigterm;
  action.sa_flags = SA_SIGINFO | SA_RESTART;
  sigaction(SIGTERM, &action, nullptr);
}

}  // namespace

void ForwardSigtermTo(pid_t supervisor) {
  TheRoute().supervisor = supervisor;
  HandleSigterm();
}

void AnnounceSigtermOn(int pipe) {
  TheRoute().pipe = pipe;
  HandleSigterm();
}

void DieOfSigterm() {
  sigset_t only;
  sigemptyset(&only);
  sigaddset(&only, SIGTERM);
  std::signal(SIGTERM, SIG_DFL);
  pthread_sigmask(SIG_UNBLOCK, &only, nullptr);
  std::raise(SIGTERM);
  _exit(128 + SIGTERM);  // A container's first process ignores the signal.
}

}  // namespace hvd::python
