// This machine's addresses, and routes from it.
#ifndef HVD_LAUNCHER_NETWORK_H_
#define HVD_LAUNCHER_NETWORK_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace hvd::launcher {

// `localhost`, 127.x.y.z or ::1, which mean another machine on every machine.
bool IsLoopbackName(const std::string& host);
// Whether the name or address stands for this machine.
bool IsThisMachine(const std::string& host);

// Those that other machines might reach, IPv4 first.
std::vector<std::string> OutwardAddresses();
// Empty if no interface has it.
std::string InterfaceWithAddress(const std::string& address);

// The first of another machine's addresses at which `port` answers. `likely` is tried first.
absl::StatusOr<std::string> FindRoute(std::vector<std::string> addresses, int port,
                                      const std::string& likely);

}  // namespace hvd::launcher

#endif  // HVD_LAUNCHER_NETWORK_H_
