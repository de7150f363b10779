#ifndef HVD_PLATFORM_BELL_H_
#define HVD_PLATFORM_BELL_H_

#include <atomic>
#include <chrono>
#include <cstdint>
#include <optional>

namespace hvd {

// Lets threads of any process sleep until something has changed. Lives in zeroed shared memory.
// A sleeper arms, checks its condition, then sleeps; a ringer changes the condition, then rings.
// Both must use sequentially consistent accesses, so that at least one sees the other.
class Bell {
 public:
  uint32_t Arm() { return word_.fetch_or(kArmed) | kArmed; }
  // Returns at once if the bell has rung since Arm(). A signal ends the sleep too.
  void Sleep(uint32_t ticket, std::optional<std::chrono::nanoseconds> timeout = std::nullopt);
  // Cancels Arm(). Only for a bell with a single sleeper: any other would miss the next ring.
  void Disarm() { word_.fetch_and(~kArmed); }
  // Wakes all sleepers, and returns whether the bell was armed. Costs one load if it was not.
  bool Ring() {
    uint32_t word = word_.load();
    if (!(word & kArmed)) return false;
    // Adding one disarms, and makes every ticket stale.
    if (word_.compare_exchange_strong(word, word + 1)) WakeAll();
    return true;
  }

 private:
  static constexpr uint32_t kArmed = 1;
  void WakeAll();

  std::atomic<uint32_t> word_{0};
};

// One turn of a busy wait.
inline void Pause() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace hvd

#endif  // HVD_PLATFORM_BELL_H_
