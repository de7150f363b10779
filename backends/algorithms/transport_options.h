// What every transport between hosts is told, and what it reports.
#ifndef HVD_BACKENDS_ALGORITHMS_TRANSPORT_OPTIONS_H_
#define HVD_BACKENDS_ALGORITHMS_TRANSPORT_OPTIONS_H_

#include <chrono>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "absl/status/status.h"

namespace hvd {

// What has become of the connection to another host.
struct PeerEvent {
  int host = 0;
  bool opened_here = false;  // Otherwise the other host opens it, and this one accepts.
  absl::Status status;       // OK when the connection has been made.
};

struct TransportOptions {
  int host = 0;
  int host_count = 1;
  std::string address;  // The numeric address on which to listen.
  std::string secret;   // Known to this generation's agents alone. Every connection proves it.
  // Allreduces up to this size take the tree, larger ones the ring. The same on all hosts.
  int64_t tree_threshold_bytes = 64 << 10;
  std::vector<std::string> host_names;                          // Optional, for messages.
  std::chrono::milliseconds silence = std::chrono::seconds(4);  // As for the agents' heartbeats.
  // Called on any thread. If it is set, a call whose connection breaks does not return until the
  // owner aborts the back end. Returning needs all connections closed, and other hosts would then
  // report this one before they have heard the true cause.
  std::function<void(PeerEvent)> on_peer;

  // "host a", for messages.
  std::string NameOf(int site) const {
    return site < std::ssize(host_names) ? "host " + host_names[site]
                                         : "host number " + std::to_string(site);
  }
};

}  // namespace hvd

#endif  // HVD_BACKENDS_ALGORITHMS_TRANSPORT_OPTIONS_H_
