#ifndef HVD_PLATFORM_THREAD_OWNER_H_
#define HVD_PLATFORM_THREAD_OWNER_H_

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <thread>

namespace hvd {

#ifdef HVD_CHECK_THREAD_OWNERS
inline constexpr bool kCheckThreadOwners = true;
#else
inline constexpr bool kCheckThreadOwners = false;
#endif

// Names the one thread that may touch some state. The sanitizer builds abort when another thread
// does, even if the two happen not to race in that run. Other builds check nothing.
class ThreadOwner {
 public:
  // Aborts unless the caller is the owner. The first thread to call becomes the owner.
  void Check(const char* file = __builtin_FILE(), int line = __builtin_LINE()) const {
    if constexpr (kCheckThreadOwners) {
      std::thread::id owner;
      const std::thread::id self = std::this_thread::get_id();
      // Relaxed, so that the check itself hides no race from TSan.
      if (owner_.compare_exchange_strong(owner, self, std::memory_order_relaxed)) return;
      if (owner == self) return;
      std::fprintf(stderr, "%s:%d: called by a thread that does not own this state\n", file, line);
      std::abort();
    }
  }
  // Hands the state to whichever thread calls Check() next.
  void Release() {
    if constexpr (kCheckThreadOwners) owner_.store({}, std::memory_order_relaxed);
  }

 private:
  mutable std::atomic<std::thread::id> owner_{std::thread::id()};
};

}  // namespace hvd

#endif  // HVD_PLATFORM_THREAD_OWNER_H_
