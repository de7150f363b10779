#ifndef HVD_RENDEZVOUS_PORTER_H_
#define HVD_RENDEZVOUS_PORTER_H_

#include <functional>
#include <thread>

#include "absl/status/statusor.h"
#include "platform/settings.h"
#include "platform/tcp.h"

namespace hvd::rendezvous {

// Port 0 picks a free one. The host "::" is every address of either family.
absl::StatusOr<TcpListener> ListenAt(const Endpoint& where);

// Accepts the connections to a job's rendezvous, and tells TLS from plain ones by their first byte.
// A port of gRPC's own speaks only one of the two, so hosts that disagree about encryption could
// not be told so.
class Porter {
 public:
  // Called on the porter's own thread. No byte has been taken from `socket`.
  using Handover = std::function<void(const Fd& listener, Fd socket, bool tls)>;

  Porter(Fd listener, Handover hand_over);
  ~Porter();

 private:
  void Work() const;

  const Fd listener_, stop_;
  const Handover hand_over_;
  std::jthread thread_;
};

}  // namespace hvd::rendezvous

#endif  // HVD_RENDEZVOUS_PORTER_H_
