// This machine's network interfaces, and how fast they are.
#ifndef HVD_PLATFORM_INTERFACES_H_
#define HVD_PLATFORM_INTERFACES_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace hvd {

// One address of an interface.
struct Interface {
  std::string name;
  std::string address;
  std::string subnet;  // Such as "10.1.0.0/16".
  int megabits = 0;    // For each second. 0 if the driver does not tell, as in many clouds.
  // A card, or a bond or VLAN on one. Not loopback, nor a container's bridge or veth.
  bool has_hardware = false;
};

// Those that are up and have a carrier, IPv4 first. Link-local IPv6 addresses are left out.
absl::StatusOr<std::vector<Interface>> ListInterfaces();

}  // namespace hvd

#endif  // HVD_PLATFORM_INTERFACES_H_
