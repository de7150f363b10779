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
};

// Global, because a signal handler takes no context argument.
Route& TheRoute() {
  static constinit Route route;
  return route;
}

void OnSigterm(int /*number*/, siginfo_t* info, void* /*context*/) {
  const int saved_errno = errno;
  const Route& route = TheRoute();
  const bool forked = getpid() != route.rank;
  if (forked || info->si_pid == route.supervisor || kill(route.supervisor, SIGTERM) != 0) {
    std::signal(SIGTERM, SIG_DFL);
    std::raise(SIGTERM);
  }
  errno = saved_errno;
}

}  // namespace

void ForwardSigtermTo(pid_t supervisor) {
  struct sigaction action {};
  if (sigaction(SIGTERM, nullptr, &action) != 0 || action.sa_handler != SIG_DFL) return;
  TheRoute().rank = getpid();
  TheRoute().supervisor = supervisor;
  action.sa_sigaction = &OnSigterm;
  action.sa_flags = SA_SIGINFO | SA_RESTART;
  sigaction(SIGTERM, &action, nullptr);
}

}  // namespace hvd::python
