#include "backends/fabric/waiter.h"

#include <poll.h>

#include <algorithm>
#include <thread>

namespace hvd::fabric {
namespace {

constexpr std::chrono::microseconds kSpinBeforeSleep{50};
constexpr std::chrono::microseconds kSpinBeforeNaps{500};
// Providers also have timers, and Slingshot's manual says that a wake-up can be missed.
constexpr std::chrono::nanoseconds kLongestSleep = std::chrono::milliseconds(10);
constexpr std::chrono::nanoseconds kShortestSleep = std::chrono::milliseconds(1);
// A wait object may stay ready for a message that has no receive yet. Then it is of no use.
constexpr int kMostIdleWakeups = 256;

}  // namespace

void Waiter::Pause(Endpoint& endpoint, bool must_retry, int wake_fd) {
  const std::chrono::nanoseconds waited = std::chrono::steady_clock::now() - since_;
  if (waited < (endpoint.has_wait_object() ? kSpinBeforeSleep : kSpinBeforeNaps)) {
    return std::this_thread::yield();
  }
  const std::chrono::nanoseconds nap = std::min(waited / 4, kLongestSleep);
  if (endpoint.has_wait_object() && idle_wakeups_ < kMostIdleWakeups) {
    idle_wakeups_ += endpoint.AwaitWork(must_retry ? nap : std::max(nap, kShortestSleep), wake_fd);
    return;
  }
  pollfd wake{wake_fd, POLLIN, 0};
  const timespec time{0, nap.count()};
  ppoll(&wake, 1, &time, nullptr);
}

}  // namespace hvd::fabric
