#include "backends/fabric/rdma_devices.h"

#include <filesystem>
#include <fstream>

namespace hvd::fabric {

std::set<std::string> ActiveRdmaDevices() {
  constexpr int kActive = 4;  // The file says "4: ACTIVE".
  std::set<std::string> names;
  std::error_code absent;
  for (const auto& device : std::filesystem::directory_iterator("/sys/class/infiniband", absent)) {
    for (const auto& port : std::filesystem::directory_iterator(device.path() / "ports", absent)) {
      int state = 0;
      std::ifstream(port.path() / "state") >> state;
      if (state == kActive) names.insert(device.path().filename());
    }
  }
  return names;
}

}  // namespace hvd::fabric
