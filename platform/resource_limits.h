// The limits that `ulimit` sets on a process.
#ifndef HVD_PLATFORM_RESOURCE_LIMITS_H_
#define HVD_PLATFORM_RESOURCE_LIMITS_H_

#include <string>

#include "absl/status/status.h"

namespace hvd {

// Names the limits that are set and can cause this errno, as in " (ulimit -n is 1024)". Empty if
// there are none.
std::string LimitsBehind(int error);

// Checks that this process may open `count` more descriptors. Raises the soft limit if it must.
absl::Status RequireSpareDescriptors(int count);

}  // namespace hvd

#endif  // HVD_PLATFORM_RESOURCE_LIMITS_H_
