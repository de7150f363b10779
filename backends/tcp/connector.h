// Makes the connections between this host and one other.
//
// The host with the higher number opens them. It puts its offer of interfaces in the store. The
// other plans the paths, listens on each, and puts the plan in the store. On every connection the
// opener proves the secret, and then the acceptor does. Last, the opener says on the first
// connection which paths to keep. The ports are closed again at that point.
#ifndef HVD_BACKENDS_TCP_CONNECTOR_H_
#define HVD_BACKENDS_TCP_CONNECTOR_H_

#include <functional>
#include <optional>
#include <vector>

#include "backends/algorithms/transport_options.h"
#include "backends/tcp/paths.h"
#include "backends/tcp/stream.h"
#include "proto/key_value_store.h"

namespace hvd {

class TcpConnector {
 public:
  struct Context {
    const TransportOptions& options;
    const TcpOptions& tcp;
    KeyValueStore& store;
    std::vector<Interface> offer;
    std::optional<TlsKey> key;
    int failed_signal = -1;  // Ends all waits once it is readable.
    // The peer is now known to be connecting too, so from here on a long wait is a fault.
    std::function<void(int site)> on_connecting;
    // Called before Connect() fails, if that is after `on_connecting`.
    std::function<void(int site, absl::Status)> on_broken;
  };

  explicit TcpConnector(Context context) : context_(std::move(context)) {}

  bool Opens(int site) const { return site < context_.options.host; }
  // Both hosts get the streams in the same order. Several threads may call this at once.
  absl::StatusOr<std::vector<TcpStream>> Connect(int site) const;

 private:
  absl::StatusOr<std::vector<TcpStream>> Open(int site) const;
  absl::StatusOr<std::vector<TcpStream>> Accept(int site) const;
  absl::Status Broken(int site, absl::Status cause) const;

  const Context context_;
};

}  // namespace hvd

#endif  // HVD_BACKENDS_TCP_CONNECTOR_H_
