#include "rendezvous/porter.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <chrono>
#include <list>
#include <memory>
#include <optional>

#include "platform/event_loop.h"
#include "platform/routes.h"
#include "platform/tls.h"

namespace hvd::rendezvous {
namespace {

// Anybody can connect, so a connection that says nothing is dropped.
constexpr auto kLongestSilence = std::chrono::seconds(30);
constexpr int kSweepMs = 10'000;
// A connection whose bytes are not acknowledged for this long is closed, as on gRPC's own ports.
constexpr int kUnacknowledgedMs = 20'000;
constexpr auto kPauseWithoutDescriptors = std::chrono::milliseconds(100);

struct Arrival {
  Fd socket;
  std::chrono::steady_clock::time_point time = std::chrono::steady_clock::now();
  std::optional<EventLoop::Watch> watch;
};

// Returns the error's number, or 0.
int TryToListen(const std::string& address, int port, TcpListener& listener) {
  const addrinfo hints{.ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (getaddrinfo(address.c_str(), std::to_string(port).c_str(), &hints, &found) != 0) {
    return EADDRNOTAVAIL;
  }
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> own(found, freeaddrinfo);
  listener.socket = Fd(socket(own->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!listener.socket.valid()) return errno;
  const int fd = listener.socket.get();
  const auto set = [fd](int level, int option, int value) {
    setsockopt(fd, level, option, &value, sizeof(value));
  };
  set(SOL_SOCKET, SO_REUSEADDR, 1);
  set(IPPROTO_TCP, TCP_USER_TIMEOUT, kUnacknowledgedMs);
  if (own->ai_family == AF_INET6) set(IPPROTO_IPV6, IPV6_V6ONLY, 0);
  // Both families keep the port at the same offset.
  sockaddr_in6 bound{};
  socklen_t length = sizeof(bound);
  if (bind(fd, own->ai_addr, own->ai_addrlen) != 0 || listen(fd, SOMAXCONN) != 0 ||
      getsockname(fd, reinterpret_cast<sockaddr*>(&bound), &length) != 0) {
    return errno;
  }
  listener.port = ntohs(bound.sin6_port);
  return 0;
}

}  // namespace

absl::StatusOr<TcpListener> ListenAt(const Endpoint& where) {
  std::vector<std::string> addresses = AddressesOf(where.host);
  if (where.host == "::") addresses.emplace_back("0.0.0.0");  // For a kernel without IPv6.
  int error = EADDRNOTAVAIL;
  for (const std::string& address : addresses) {
    TcpListener listener;
    error = TryToListen(address, where.port, listener);
    if (error == 0) return listener;
    if (error == EADDRINUSE) break;
  }
  return SystemError("the rendezvous cannot listen on " + where.ToString(), error);
}

Porter::Porter(Fd listener, Handover hand_over)
    : listener_(std::move(listener)),
      stop_(MakeSignal()),
      hand_over_(std::move(hand_over)),
      thread_([this] { Work(); }) {}

Porter::~Porter() { RaiseSignal(stop_.get()); }

void Porter::Work() const {
  EventLoop loop;
  std::list<Arrival> arrivals;  // The oldest first.
  const auto hear = [&](std::list<Arrival>::iterator arrival) {
    char first = 0;
    const ssize_t count = recv(arrival->socket.get(), &first, 1, MSG_PEEK);
    if (count < 0 && errno == EAGAIN) return;
    arrival->watch.reset();
    if (count > 0) hand_over_(listener_, std::move(arrival->socket), first == kTlsFirstByte);
    arrivals.erase(arrival);
  };
  const EventLoop::Watch accepting(loop, listener_.get(), [&] {
    Fd socket = AcceptTcp(listener_);
    if (!socket.valid()) {
      // The listener stays readable, and the loop would spin.
      if (errno == EMFILE || errno == ENFILE) std::this_thread::sleep_for(kPauseWithoutDescriptors);
      return;
    }
    const auto arrival = arrivals.emplace(arrivals.end());
    arrival->socket = std::move(socket);
    arrival->watch.emplace(loop, arrival->socket.get(), [&hear, arrival] { hear(arrival); });
  });
  bool stopped = false;
  const EventLoop::Watch stopping(loop, stop_.get(), [&] { stopped = true; });
  while (!stopped) {
    loop.RunOnce(arrivals.empty() ? -1 : kSweepMs);
    const auto oldest_allowed = std::chrono::steady_clock::now() - kLongestSilence;
    while (!arrivals.empty() && arrivals.front().time < oldest_allowed) arrivals.pop_front();
  }
}

}  // namespace hvd::rendezvous
