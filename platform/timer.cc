#include "platform/timer.h"

#include <sys/timerfd.h>

namespace hvd {

Fd MakeTimer(std::chrono::milliseconds period) {
  Fd timer(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK));
  const timespec interval{period.count() / 1000, period.count() % 1000 * 1'000'000};
  const itimerspec schedule{interval, interval};
  timerfd_settime(timer.get(), 0, &schedule, nullptr);
  return timer;
}

}  // namespace hvd
