#ifndef HVD_BACKENDS_FABRIC_OPTIONS_H_
#define HVD_BACKENDS_FABRIC_OPTIONS_H_

#include <cstddef>
#include <string>
#include <vector>

namespace hvd::fabric {

// What may differ between hosts. libfabric itself reads FI_PROVIDER and its providers' variables.
struct Options {
  static Options FromEnvironment();

  std::string library = "libfabric.so.1";
  // The host takes the first of these that it has. libfabric calls them domains.
  std::vector<std::string> devices;

  // Tests change the rest, to act like providers with other limits.
  size_t piece_bytes = 1 << 20;  // A longer message travels in pieces.
  size_t spare_slots = 128;      // Pieces in flight each way, beyond one for each peer.
  bool use_wait_object = true;
};

// Sets libfabric's variables that hvd needs and the user has not set. Call it before libfabric is
// loaded, while the process has one thread.
void PrepareEnvironment();

}  // namespace hvd::fabric

#endif  // HVD_BACKENDS_FABRIC_OPTIONS_H_
