#include "daemon/tree/doorway.h"

#include <sys/socket.h>

namespace hvd {
namespace {

// Anybody can connect, so connections that have proved nothing are limited in number and in time.
constexpr size_t kMostVisitors = 128;
constexpr int kLongestWait = std::chrono::minutes(1) / kTick;

}  // namespace

Doorway::Doorway(EventLoop& loop, TcpListener listener,
                 std::function<bool(const Greeting&, Fd&)> offer)
    : loop_(loop),
      listener_(std::move(listener)),
      offer_(std::move(offer)),
      watch_(loop, listener_.socket.get(), [this] { Accept(); }) {}

void Doorway::Accept() {
  Fd socket = AcceptTcp(listener_.socket);
  if (!socket.valid()) return;
  if (visitors_.size() == kMostVisitors) visitors_.pop_front();
  const auto visitor = visitors_.emplace(visitors_.end());
  visitor->socket = std::move(socket);
  visitor->watch.emplace(loop_, visitor->socket.get(), [this, visitor] { Read(visitor); });
}

void Doorway::Read(std::list<Visitor>::iterator visitor) {
  const ssize_t count =
      recv(visitor->socket.get(), reinterpret_cast<char*>(&visitor->greeting) + visitor->received,
           sizeof(Greeting) - visitor->received, 0);
  if (count < 0 && errno == EAGAIN) return;
  if (count > 0) {
    visitor->received += count;
    if (visitor->received < sizeof(Greeting)) return;
    visitor->watch.reset();
    if (!offer_(visitor->greeting, visitor->socket)) return;
  }
  visitors_.erase(visitor);
}

void Doorway::OfferAgain() {
  visitors_.remove_if(
      [&](Visitor& visitor) { return !visitor.watch && offer_(visitor.greeting, visitor.socket); });
}

void Doorway::Tick() {
  visitors_.remove_if([](Visitor& visitor) { return ++visitor.ticks > kLongestWait; });
}

}  // namespace hvd
