#ifndef HVD_DAEMON_TREE_DOORWAY_H_
#define HVD_DAEMON_TREE_DOORWAY_H_

#include <functional>
#include <list>
#include <optional>

#include "daemon/tree/tree_link.h"
#include "platform/tcp.h"

namespace hvd {

// Where other agents connect. A child may hear of a generation before its parent does, so its
// connection waits here until the parent has started that generation.
class Doorway {
 public:
  // Takes the socket, or returns false to have it offered again later.
  using Offer = std::function<bool(const Greeting&, TreeSocket&)>;

  // With a key, only TLS is accepted.
  Doorway(EventLoop& loop, TcpListener listener, std::optional<TlsKey> key, Offer offer);

  int port() const { return listener_.port; }
  void OfferAgain();
  // Drops the connections that have waited too long.
  void Tick();

 private:
  struct Visitor {
    TreeSocket socket;
    std::optional<EventLoop::Watch> watch;  // Until the greeting is whole.
    Greeting greeting;
    size_t received = 0;
    int ticks = 0;
  };

  void Accept();
  void Read(std::list<Visitor>::iterator visitor);

  EventLoop& loop_;
  const TcpListener listener_;
  const std::optional<TlsKey> key_;
  const Offer offer_;
  std::list<Visitor> visitors_;
  EventLoop::Watch watch_;
};

}  // namespace hvd

#endif  // HVD_DAEMON_TREE_DOORWAY_H_
