#include "platform/tcp.h"

#include <ifaddrs.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <array>
#include <memory>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "platform/status_macros.h"

namespace hvd {
namespace {

using Addresses = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

absl::StatusOr<Addresses> Resolve(const std::string& host, int port, int flags) {
  addrinfo hints{};
  hints.ai_flags = flags;
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(host.c_str(), absl::StrCat(port).c_str(), &hints, &found)) {
    return absl::UnavailableError(absl::StrCat("can't resolve ", host, ": ", gai_strerror(error)));
  }
  return Addresses(found, freeaddrinfo);
}

std::string Numeric(const sockaddr* address) {
  std::array<char, NI_MAXHOST> text{};
  getnameinfo(address, address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6),
              text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  return text.data();
}

// A sockaddr_in6 also holds an IPv4 address, and both families keep the port at the same offset.
sockaddr_in6 LocalAddress(const Fd& socket) {
  sockaddr_in6 address{};
  socklen_t length = sizeof(address);
  getsockname(socket.get(), reinterpret_cast<sockaddr*>(&address), &length);
  return address;
}

Fd WithoutDelay(int fd) {
  const int on = 1;
  if (fd >= 0) setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
  return Fd(fd);
}

Fd NewTcpSocket(int family) {
  return WithoutDelay(socket(family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
}

}  // namespace

absl::StatusOr<TcpListener> ListenTcp(const std::string& address) {
  HVD_ASSIGN_OR_RETURN(const Addresses own, Resolve(address, 0, AI_NUMERICHOST));
  Fd fd = NewTcpSocket(own->ai_family);
  if (bind(fd.get(), own->ai_addr, own->ai_addrlen) != 0 || listen(fd.get(), SOMAXCONN) != 0) {
    return SystemError("can't listen on " + address);
  }
  const int port = ntohs(LocalAddress(fd).sin6_port);
  return TcpListener{std::move(fd), port};
}

Fd AcceptTcp(const Fd& listener) {
  return WithoutDelay(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
}

absl::StatusOr<Fd> ConnectTcp(const std::string& address, int port) {
  HVD_ASSIGN_OR_RETURN(const Addresses peer, Resolve(address, port, AI_NUMERICHOST));
  Fd fd = NewTcpSocket(peer->ai_family);
  if (connect(fd.get(), peer->ai_addr, peer->ai_addrlen) != 0 && errno != EINPROGRESS) {
    return SystemError("can't connect to " + address);
  }
  return fd;
}

absl::StatusOr<std::string> AddressTowards(const std::string& host) {
  HVD_ASSIGN_OR_RETURN(const Addresses peers, Resolve(host, 1, 0));
  // IPv4 first, so that agents choose the same family.
  for (const int family : {AF_INET, AF_INET6}) {
    for (const addrinfo* peer = peers.get(); peer; peer = peer->ai_next) {
      if (peer->ai_family != family) continue;
      const Fd probe(socket(family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
      if (connect(probe.get(), peer->ai_addr, peer->ai_addrlen) != 0) continue;
      const sockaddr_in6 own = LocalAddress(probe);
      return Numeric(reinterpret_cast<const sockaddr*>(&own));
    }
  }
  return absl::UnavailableError("there is no route to " + host);
}

absl::StatusOr<std::string> AddressOfInterface(const std::string& names) {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return SystemError("can't list the network interfaces");
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> owner(first, freeifaddrs);
  for (const absl::string_view name : absl::StrSplit(names, absl::ByAnyChar(", "))) {
    for (const int family : {AF_INET, AF_INET6}) {
      for (const ifaddrs* at = first; at; at = at->ifa_next) {
        if (name == at->ifa_name && at->ifa_addr && at->ifa_addr->sa_family == family) {
          return Numeric(at->ifa_addr);
        }
      }
    }
  }
  return absl::InvalidArgumentError("no network interface named " + names + " has an address");
}

absl::StatusOr<std::string> InterfaceWithAddress(const std::string& address) {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return SystemError("can't list the network interfaces");
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> owner(first, freeifaddrs);
  const std::string wanted = address.starts_with("127.") ? "127.0.0.1" : address;
  for (const ifaddrs* at = first; at; at = at->ifa_next) {
    const int family = at->ifa_addr ? at->ifa_addr->sa_family : AF_UNSPEC;
    if ((family == AF_INET || family == AF_INET6) && Numeric(at->ifa_addr) == wanted) {
      return at->ifa_name;
    }
  }
  return absl::InvalidArgumentError("no network interface has the address " + address);
}

}  // namespace hvd
