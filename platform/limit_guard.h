// Keeps hvd's own programs working under `ulimit`, or ends them with a message that names the
// limit. It changes the whole process, so libhvd must not link it.
#ifndef HVD_PLATFORM_LIMIT_GUARD_H_
#define HVD_PLATFORM_LIMIT_GUARD_H_

namespace hvd {

// Call this first in main(), before any thread starts.
void GuardAgainstLimits();

}  // namespace hvd

#endif  // HVD_PLATFORM_LIMIT_GUARD_H_
