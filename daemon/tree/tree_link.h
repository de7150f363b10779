#ifndef HVD_DAEMON_TREE_TREE_LINK_H_
#define HVD_DAEMON_TREE_TREE_LINK_H_

#include <functional>
#include <optional>
#include <string>

#include "daemon/negotiation/messages.h"
#include "daemon/negotiation/request_cache.h"
#include "daemon/tree/tree_socket.h"
#include "platform/event_loop.h"
#include "proto/frames.h"

namespace hvd {

// The first bytes from a child to its parent.
struct Greeting {
  int64_t generation = 0;
  int64_t host = 0;
  char proof[64] = {};

  // `secret` is known only to the agents of that generation.
  static Greeting Make(int64_t generation, int host, const std::string& secret);
  bool Proves(const std::string& secret) const;
};

// The connection to one neighbour in the tree. It never blocks. For the event loop's thread.
class TreeLink {
 public:
  enum class Breakage : uint8_t { kUnreachable, kClosed, kMalformed };
  struct Events {
    std::function<void()> on_bytes;
    std::function<void(Message)> on_message;
    std::function<void(Breakage)> on_broken;  // The last event.
  };

  TreeLink(EventLoop& loop, int cache_capacity, Events events)
      : loop_(loop), events_(std::move(events)), sent_(cache_capacity) {}

  // Messages that were sent earlier wait in a queue for the socket. A child attaches, with its
  // greeting, before it sends anything.
  void Attach(TreeSocket socket, const Greeting* greeting = nullptr);
  bool attached() const { return socket_.valid(); }
  // Whether any bytes have come from the neighbour.
  bool heard() const { return heard_; }
  void Send(const Message& message) { output_.Push(message, sent_); }
  void Flush();

 private:
  void Read();
  void Rewatch() { watch_->WantWritable(socket_.WantsWritable(!output_.unread().empty())); }
  void Break(Breakage how);

  EventLoop& loop_;
  const Events events_;
  SentRequests sent_;
  ReceivedRequests received_;
  FrameQueue input_, output_;
  bool heard_ = false;
  TreeSocket socket_;
  std::optional<EventLoop::Watch> watch_;
};

}  // namespace hvd

#endif  // HVD_DAEMON_TREE_TREE_LINK_H_
