#include "backends/gloo/pair.h"

#include <gloo/common/error.h>
#include <gloo/transport/tcp/context.h>
#include <gloo/transport/tcp/device.h>
#include <gloo/transport/tcp/pair.h>
#include <netinet/in.h>

#include <atomic>
#include <exception>
#include <mutex>
#include <thread>

namespace hvd {
namespace {

namespace tcp = gloo::transport::tcp;

// Gloo's event loop catches nothing, and a pair can throw there, as when the peer has reset a
// connection before it is accepted. This class makes such an exception fail the pair, not the
// process.
class GuardedPair final : public tcp::Pair {
 public:
  using Pair::Pair;

  // Closes the pair before the base class's destructor does, so that no event reaches the base
  // class's unguarded handler.
  ~GuardedPair() override {
    const std::lock_guard lock(m_);
    if (state_ != CLOSED) changeState(CLOSED);
  }

  void handleEvents(int events) override {
    try {
      Pair::handleEvents(events);
    } catch (const std::exception&) {
      // Whoever closes the pair holds its lock, and waits for this thread.
      std::unique_lock lock(m_, std::defer_lock);
      while (!closing_ && !lock.try_lock()) std::this_thread::yield();
      if (!closing_) signalException(std::current_exception());
    }
  }

  int socket() {
    const std::lock_guard lock(m_);
    return fd_;
  }

 private:
  void changeState(state next) noexcept override {
    if (next == CLOSED) {
      closing_ = true;
      // Gloo aborts on closing a socket that it had not yet given to its loop.
      if (fd_ >= 0 && state_ < CONNECTED) device_->registerDescriptor(fd_, 0, this);
    }
    Pair::changeState(next);
  }

  std::atomic<bool> closing_ = false;
};

class GuardedContext final : public tcp::Context {
 public:
  using Context::Context;

  std::unique_ptr<gloo::transport::Pair>& createPair(int peer) override {
    return pairs_[peer] =
               std::make_unique<GuardedPair>(this, device_.get(), peer, gloo::kNoTimeout);
  }
};

// The bytes of the IP address, and the port as it is stored.
std::pair<std::string, in_port_t> SortKey(const std::vector<char>& address) {
  const sockaddr_storage storage = tcp::Address(address).getSockaddr();
  const auto key = [](const auto& ip, in_port_t port) {
    return std::pair(std::string(reinterpret_cast<const char*>(&ip), sizeof(ip)), port);
  };
  if (storage.ss_family == AF_INET6) {
    const auto& v6 = reinterpret_cast<const sockaddr_in6&>(storage);
    return key(v6.sin6_addr, v6.sin6_port);
  }
  const auto& v4 = reinterpret_cast<const sockaddr_in&>(storage);
  return key(v4.sin_addr, v4.sin_port);
}

}  // namespace

std::shared_ptr<gloo::transport::Context> MakeContextWithPair(
    const std::shared_ptr<gloo::transport::Device>& device) {
  auto context =
      std::make_shared<GuardedContext>(std::static_pointer_cast<tcp::Device>(device), 0, kPeer + 1);
  context->setTimeout(gloo::kNoTimeout);
  context->createPair(kPeer);
  return context;
}

int SocketOf(gloo::transport::Context& context) {
  return static_cast<GuardedPair&>(*context.getPair(kPeer)).socket();
}

// Gloo lets the end with the greater address open, but tells only once it has connected.
bool OpensConnection(const std::vector<char>& own, const std::vector<char>& peer) {
  return SortKey(own) > SortKey(peer);
}

}  // namespace hvd
