#ifndef HVD_PLATFORM_CHECKED_MUTEX_H_
#define HVD_PLATFORM_CHECKED_MUTEX_H_

#include <mutex>

#include "platform/thread_owner.h"

namespace hvd {

// A mutex that knows its holder, so that code which relies on its caller's lock can say so. Like
// ThreadOwner, it checks only in the sanitizer builds.
class CheckedMutex {
 public:
  void lock() {
    mutex_.lock();
    SetHolder(std::this_thread::get_id());
  }
  void unlock() {
    SetHolder({});
    mutex_.unlock();
  }

  void CheckHeld(const char* file = __builtin_FILE(), int line = __builtin_LINE()) const {
    if constexpr (kCheckThreadOwners) {
      if (holder_.load(std::memory_order_relaxed) == std::this_thread::get_id()) return;
      std::fprintf(stderr, "%s:%d: called by a thread that does not hold the lock\n", file, line);
      std::abort();
    }
  }

 private:
  void SetHolder(std::thread::id thread) {
    if constexpr (kCheckThreadOwners) holder_.store(thread, std::memory_order_relaxed);
  }

  std::mutex mutex_;
  std::atomic<std::thread::id> holder_{std::thread::id()};
};

}  // namespace hvd

#endif  // HVD_PLATFORM_CHECKED_MUTEX_H_
