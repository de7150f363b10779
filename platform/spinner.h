#ifndef HVD_PLATFORM_SPINNER_H_
#define HVD_PLATFORM_SPINNER_H_

#include <sched.h>

#include <algorithm>
#include <chrono>
#include <cstdint>

namespace hvd {

// Decides whether a thread that waits should spin or sleep. A spin saves a wake-up if the wait is
// short. If it is long, as on a slow link or a crowded host, the spin is wasted. So each spin that
// runs out doubles the number of waits that sleep at once.
class Spinner {
 public:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::microseconds kLongestSpin{200};
  static constexpr int kMostSkips = 127;

  // Call it each time that there is nothing to do. Either it yields the processor and returns true,
  // or it returns false and the caller should sleep.
  bool Spin() {
    if (state_ == State::kWorking) {
      state_ = skips_ > 0 ? State::kSleeping : State::kSpinning;
      skips_ = std::max(skips_ - 1, 0);
      began_ = Clock::now();
    }
    if (state_ == State::kSleeping) return false;
    sched_yield();
    if (Clock::now() - began_ > kLongestSpin) {
      state_ = State::kSleeping;
      skips_ = penalty_;
      penalty_ = std::min(2 * penalty_ + 1, kMostSkips);
    }
    return true;
  }

  // Call it when there is something to do again.
  void EndWait() {
    if (state_ == State::kSpinning) penalty_ /= 2;
    state_ = State::kWorking;
  }

 private:
  enum class State : uint8_t { kWorking, kSpinning, kSleeping };

  State state_ = State::kWorking;
  Clock::time_point began_;
  int skips_ = 0;    // How many more waits sleep at once.
  int penalty_ = 0;  // What `skips_` becomes when the next spin runs out.
};

}  // namespace hvd

#endif  // HVD_PLATFORM_SPINNER_H_
