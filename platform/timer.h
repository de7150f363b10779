#ifndef HVD_PLATFORM_TIMER_H_
#define HVD_PLATFORM_TIMER_H_

#include <chrono>
#include <cstdint>

#include "platform/fd.h"

namespace hvd {

// The monotonic clock, which reads the same in all processes of a host.
inline int64_t SteadyNanos() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// A descriptor that becomes readable after each period, and stays so until ClearSignal().
Fd MakeTimer(std::chrono::milliseconds period);

}  // namespace hvd

#endif  // HVD_PLATFORM_TIMER_H_
