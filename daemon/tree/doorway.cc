#include "daemon/tree/doorway.h"

namespace hvd {
namespace {

// Anybody can connect, so connections that have proved nothing are limited in number and in time.
constexpr size_t kMostVisitors = 128;
constexpr int kLongestWait = std::chrono::minutes(1) / kTick;

}  // namespace

Doorway::Doorway(EventLoop& loop, TcpListener listener, std::optional<TlsKey> key, Offer offer)
    : loop_(loop),
      listener_(std::move(listener)),
      key_(std::move(key)),
      offer_(std::move(offer)),
      watch_(loop, listener_.socket.get(), [this] { Accept(); }) {}

void Doorway::Accept() {
  Fd accepted = AcceptTcp(listener_.socket);
  if (!accepted.valid()) return;
  auto socket = TreeSocket::Open(std::move(accepted), key_, TlsStream::Role::kServer);
  if (!socket.ok()) return;
  if (visitors_.size() == kMostVisitors) visitors_.pop_front();
  const auto visitor = visitors_.emplace(visitors_.end());
  visitor->socket = *std::move(socket);
  visitor->watch.emplace(loop_, visitor->socket.fd(), [this, visitor] { Read(visitor); });
}

void Doorway::Read(std::list<Visitor>::iterator visitor) {
  const std::span greeting(reinterpret_cast<char*>(&visitor->greeting), sizeof(Greeting));
  const absl::StatusOr<size_t> count = visitor->socket.Read(greeting.subspan(visitor->received));
  if (count.ok()) {
    visitor->received += *count;
    if (visitor->received < sizeof(Greeting)) {
      return visitor->watch->WantWritable(visitor->socket.WantsWritable(/*has_output=*/false));
    }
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
