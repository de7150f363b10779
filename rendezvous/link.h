// The way from a client to the rendezvous.
#ifndef HVD_RENDEZVOUS_LINK_H_
#define HVD_RENDEZVOUS_LINK_H_

#include <functional>
#include <memory>

#include "rendezvous/client.h"
#include "rendezvous/messages.h"

namespace hvd::rendezvous {

// Called one at a time, from any thread, possibly within Send(). None may block.
struct LinkEvents {
  std::function<void(Notice)> on_notice;
  std::function<void(absl::Status)> on_lost;
};

// The destructor waits briefly for queued messages to be sent.
class Link {
 public:
  virtual ~Link() = default;
  // Thread-safe, and does not block.
  virtual void Send(Request request) = 0;
};

std::unique_ptr<Link> OpenGrpcLink(const RendezvousOptions& options, LinkEvents events);

}  // namespace hvd::rendezvous

#endif  // HVD_RENDEZVOUS_LINK_H_
