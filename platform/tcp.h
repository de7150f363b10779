// Non-blocking TCP sockets without Nagle's delay. Addresses are numeric unless stated.
#ifndef HVD_PLATFORM_TCP_H_
#define HVD_PLATFORM_TCP_H_

#include <string>

#include "absl/status/statusor.h"
#include "platform/fd.h"

namespace hvd {

struct TcpListener {
  Fd socket;
  int port = 0;
};
// Listens on a port that the kernel chooses.
absl::StatusOr<TcpListener> ListenTcp(const std::string& address);
// The result is not valid if no connection is pending.
Fd AcceptTcp(const Fd& listener);
// Only starts to connect. A failure shows in the first read.
absl::StatusOr<Fd> ConnectTcp(const std::string& address, int port);

// The address of this machine from which packets would go to `host`, a name or an address.
// Sends nothing to `host`.
absl::StatusOr<std::string> AddressTowards(const std::string& host);
// The address of the first interface in a comma-separated list that has one.
absl::StatusOr<std::string> AddressOfInterface(const std::string& names);
// The name of the interface that has `address`. All of 127.0.0.0/8 counts as 127.0.0.1.
absl::StatusOr<std::string> InterfaceWithAddress(const std::string& address);

}  // namespace hvd

#endif  // HVD_PLATFORM_TCP_H_
