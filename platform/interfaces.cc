#include "platform/interfaces.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/in.h>

#include <algorithm>
#include <array>
#include <bit>
#include <filesystem>
#include <fstream>
#include <memory>
#include <span>

#include "absl/strings/str_cat.h"
#include "platform/fd.h"

namespace hvd {
namespace {

std::vector<uint8_t> IpBytes(int family, const sockaddr* address) {
  const auto bytes = [](const auto& ip) {
    const auto* first = reinterpret_cast<const uint8_t*>(&ip);
    return std::vector(first, first + sizeof(ip));
  };
  return family == AF_INET ? bytes(reinterpret_cast<const sockaddr_in*>(address)->sin_addr)
                           : bytes(reinterpret_cast<const sockaddr_in6*>(address)->sin6_addr);
}

std::string IpText(int family, std::span<const uint8_t> bytes) {
  std::array<char, INET6_ADDRSTRLEN> text{};
  inet_ntop(family, bytes.data(), text.data(), text.size());
  return text.data();
}

bool RestsOnHardware(const std::filesystem::path& folder) {
  std::error_code error;
  for (std::filesystem::directory_iterator at(folder, error), end; at != end; at.increment(error)) {
    const std::string name = at->path().filename();
    if (name == "device" || (name.starts_with("lower_") && RestsOnHardware(*at))) return true;
  }
  return false;
}

Interface DescribeInterface(const ifaddrs& entry) {
  const int family = entry.ifa_addr->sa_family;
  std::vector<uint8_t> ip = IpBytes(family, entry.ifa_addr);
  Interface interface = {.name = entry.ifa_name, .address = IpText(family, ip)};

  const std::vector<uint8_t> mask = IpBytes(family, entry.ifa_netmask);
  int prefix = 0;
  for (size_t i = 0; i < ip.size(); ++i) {
    ip[i] &= mask[i];
    prefix += std::popcount(mask[i]);
  }
  interface.subnet = absl::StrCat(IpText(family, ip), "/", prefix);

  const std::filesystem::path folder = "/sys/class/net/" + interface.name;
  if (int speed = 0; std::ifstream(folder / "speed") >> speed) {
    interface.megabits = std::max(speed, 0);
  }
  interface.has_hardware = RestsOnHardware(folder);
  return interface;
}

}  // namespace

absl::StatusOr<std::vector<Interface>> ListInterfaces() {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return SystemError("can't list the network interfaces");
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> owner(first, freeifaddrs);
  std::vector<Interface> interfaces;
  for (const int family : {AF_INET, AF_INET6}) {
    for (const ifaddrs* at = first; at; at = at->ifa_next) {
      if (!at->ifa_addr || !at->ifa_netmask || at->ifa_addr->sa_family != family) continue;
      if (!(at->ifa_flags & IFF_RUNNING)) continue;
      if (family == AF_INET6 &&
          IN6_IS_ADDR_LINKLOCAL(&reinterpret_cast<const sockaddr_in6*>(at->ifa_addr)->sin6_addr)) {
        continue;
      }
      interfaces.push_back(DescribeInterface(*at));
    }
  }
  return interfaces;
}

}  // namespace hvd
