#include "daemon/node/systemd.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <chrono>
#include <climits>
#include <csignal>
#include <cstdio>
#include <thread>

#include "absl/strings/str_cat.h"
#include "platform/settings.h"

namespace hvd {
namespace {

constexpr int kFirstPassedFd = 3;
constexpr auto kExhaustionPause = std::chrono::milliseconds(50);

void Notify(absl::string_view state) {
  const std::string path = Setting("NOTIFY_SOCKET");
  if (path.empty()) return;
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  const size_t length = path.copy(address.sun_path, sizeof(address.sun_path));
  if (path[0] == '@') address.sun_path[0] = '\0';
  const Fd sender(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  sendto(sender.get(), state.data(), state.size(), MSG_DONTWAIT,
         reinterpret_cast<sockaddr*>(&address), offsetof(sockaddr_un, sun_path) + length);
}

}  // namespace

Fd ActivatedSocket() {
  if (Setting("LISTEN_PID") != absl::StrCat(getpid())) return {};
  fcntl(kFirstPassedFd, F_SETFD, FD_CLOEXEC);
  return Fd(kFirstPassedFd);
}

void Journal(int priority, absl::string_view message) {
  const std::string prefix =
      Setting("JOURNAL_STREAM").empty() ? "hvd-agent: " : absl::StrCat("<", priority, ">");
  std::fputs(absl::StrCat(prefix, message, "\n").c_str(), stderr);
}

Fd CatchTermination() {
  sigset_t caught;
  sigemptyset(&caught);
  for (const int number : {SIGINT, SIGTERM}) sigaddset(&caught, number);
  sigprocmask(SIG_BLOCK, &caught, nullptr);
  return Fd(signalfd(-1, &caught, SFD_CLOEXEC));
}

void AcceptUntilTerminated(const Fd& listener, const Fd& termination, int socket_flags,
                           const std::function<void(Fd)>& on_connection) {
  using Clock = std::chrono::steady_clock;
  const int period_ms = NumberSetting("WATCHDOG_USEC", 1, INT_MAX).value_or(INT_MAX) / 4000;
  fcntl(listener.get(), F_SETFL, O_NONBLOCK);
  Notify("READY=1");
  std::array<pollfd, 2> events = {{{listener.get(), POLLIN, 0}, {termination.get(), POLLIN, 0}}};
  for (Clock::time_point due; events[1].revents == 0;) {
    if (Clock::now() >= due) {
      Notify("WATCHDOG=1");
      due = Clock::now() + std::chrono::milliseconds(period_ms);
    }
    poll(events.data(), events.size(), period_ms);
    if (events[0].revents == 0 || events[1].revents != 0) continue;
    if (Fd peer(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC | socket_flags));
        peer.valid()) {
      on_connection(std::move(peer));
    } else if (errno != EAGAIN) {
      std::this_thread::sleep_for(kExhaustionPause);
    }
  }
  Notify("STOPPING=1");
}

}  // namespace hvd
