#include "platform/routes.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <poll.h>

#include <algorithm>
#include <array>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "platform/settings.h"
#include "platform/status_macros.h"
#include "platform/tcp.h"

namespace hvd {
namespace {

constexpr int kProbeTimeoutMs = 4000;  // Lets TCP try three times.

struct Interface {
  std::string name;
  std::string address;
};

std::vector<Interface> Interfaces() {
  std::vector<Interface> interfaces;
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return interfaces;
  for (const int family : {AF_INET, AF_INET6}) {
    for (const ifaddrs* at = first; at != nullptr; at = at->ifa_next) {
      if (!at->ifa_addr || at->ifa_addr->sa_family != family || !(at->ifa_flags & IFF_UP)) continue;
      std::array<char, NI_MAXHOST> text{};
      getnameinfo(at->ifa_addr, family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6),
                  text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
      interfaces.push_back({at->ifa_name, text.data()});
    }
  }
  freeifaddrs(first);
  return interfaces;
}

absl::Status Probe(const std::string& address, int port) {
  HVD_ASSIGN_OR_RETURN(const Fd socket, ConnectTcp(address, port));
  pollfd connected{.fd = socket.get(), .events = POLLOUT};
  int error = ETIMEDOUT;
  socklen_t length = sizeof(error);
  if (poll(&connected, 1, kProbeTimeoutMs) > 0) {
    getsockopt(socket.get(), SOL_SOCKET, SO_ERROR, &error, &length);
  }
  return error == 0 ? absl::OkStatus() : SystemError(address, error);
}

}  // namespace

bool IsLoopbackName(const std::string& host) {
  in_addr address{};
  return absl::EqualsIgnoreCase(host, "localhost") || host == "::1" ||
         (inet_pton(AF_INET, host.c_str(), &address) == 1 && absl::StartsWith(host, "127."));
}

bool IsThisMachine(const std::string& host) {
  const auto is_own = [](const std::string& address) {
    return IsLoopbackName(address) || InterfaceWithAddress(address).ok();
  };
  return IsLoopbackName(host) || absl::EqualsIgnoreCase(host, MachineName()) ||
         std::ranges::any_of(AddressesOf(host), is_own);
}

std::vector<std::string> AddressesOf(const std::string& host) {
  addrinfo* found = nullptr;
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  if (getaddrinfo(host.c_str(), nullptr, &hints, &found) != 0) return {};
  std::vector<std::string> addresses;
  for (const addrinfo* at = found; at != nullptr; at = at->ai_next) {
    std::array<char, NI_MAXHOST> text{};
    getnameinfo(at->ai_addr, at->ai_addrlen, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
    addresses.emplace_back(text.data());
  }
  freeaddrinfo(found);
  std::stable_partition(addresses.begin(), addresses.end(),
                        [](const auto& it) { return !absl::StrContains(it, ':'); });
  return addresses;
}

std::vector<std::string> OutwardAddresses() {
  std::vector<std::string> addresses;
  for (const auto& [name, address] : Interfaces()) {
    const bool link_local = absl::StrContains(address, '%');
    if (!IsLoopbackName(address) && !link_local) addresses.push_back(address);
  }
  return addresses;
}

absl::StatusOr<std::string> FindRoute(std::vector<std::string> addresses, int port,
                                      const std::string& likely) {
  // An address that this machine has too, such as Docker's bridge, probably leads back here. Such
  // addresses are tried last.
  const auto is_foreign = [](const std::string& address) {
    return !InterfaceWithAddress(address).ok();
  };
  std::stable_partition(addresses.begin(), addresses.end(), is_foreign);
  std::stable_partition(addresses.begin(), addresses.end(),
                        [&](const std::string& address) { return address == likely; });
  std::vector<std::string> failures;
  for (const std::string& address : addresses) {
    const absl::Status status = Probe(address, port);
    if (status.ok()) return address;
    failures.emplace_back(status.message());
  }
  return absl::UnavailableError(absl::StrJoin(failures, "; "));
}

}  // namespace hvd
