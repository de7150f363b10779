// Which interfaces two hosts use, with how many connections and threads. These are pure functions.
//
// A path is an interface of one host with an interface of the other. The main interface is the one
// with the agent's address.
#ifndef HVD_BACKENDS_TCP_PATHS_H_
#define HVD_BACKENDS_TCP_PATHS_H_

#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "platform/interfaces.h"

namespace hvd {

// The same on all hosts. Where a field is 0 or empty, the links' speeds decide.
struct TcpOptions {
  bool encrypt = false;
  int link_megabits = 0;  // Of a host. It stands in for the speed of a card that reports none.
  int connections = 0;    // On each path.
  int threads = 0;        // With the calling thread.
  // Names, of which a host uses those that it has. Its first is paired with a peer's first, and so
  // on.
  std::vector<std::string> interfaces;
  bool main_interface_only = false;  // Unless `interfaces` has names.
};

inline constexpr int kMostConnectionsOnPath = 32;

// Whether the options ask for more than one of Gloo's pairs gives: one connection on one thread.
bool NeedsDirectTcp(const TcpOptions& options);

struct TcpPath {
  std::string address;  // Of the host that accepts.
  int megabits = 0;     // Of the slower end, or 0 if either's speed is unknown.
  int connections = 1;
  bool required = true;  // Otherwise it is a guess, and is dropped if it does not connect.
};

// The interfaces that a host offers its peers: the named ones, or else the main one and then all
// hardware that is at least as fast, on subnets of its own.
absl::StatusOr<std::vector<Interface>> OfferInterfaces(std::span<const Interface> all,
                                                       const std::string& main_address,
                                                       const TcpOptions& options);

// The paths to try between two offers. The first is required.
std::vector<TcpPath> PlanPaths(std::span<const Interface> acceptor,
                               std::span<const Interface> opener, const TcpOptions& options);

// Which paths to use of those that have connected. All connections carry equal shares, so a slower
// path would hold up the rest, and is used only if it was named.
std::vector<bool> KeepPaths(std::span<const TcpPath> paths, const std::vector<bool>& connected,
                            const TcpOptions& options);

// How many threads a host with so many processors needs to fill the interfaces that it offers.
int ThreadsFor(std::span<const Interface> offer, int processors, const TcpOptions& options);

}  // namespace hvd

#endif  // HVD_BACKENDS_TCP_PATHS_H_
