// This machine's addresses, and routes from it.
#ifndef HVD_PLATFORM_ROUTES_H_
#define HVD_PLATFORM_ROUTES_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace hvd {

// `localhost`, 127.x.y.z or ::1. Every machine takes such a name to mean itself.
bool IsLoopbackName(const std::string& host);
// Whether the name or address stands for this machine.
bool IsThisMachine(const std::string& host);

// This machine's addresses that other machines might reach, IPv4 first.
std::vector<std::string> OutwardAddresses();
// The numeric addresses of a name, IPv4 first. Empty if it does not resolve.
std::vector<std::string> AddressesOf(const std::string& host);

// The first of another machine's addresses at which `port` answers. `likely` is tried first.
absl::StatusOr<std::string> FindRoute(std::vector<std::string> addresses, int port,
                                      const std::string& likely);

}  // namespace hvd

#endif  // HVD_PLATFORM_ROUTES_H_
