#ifndef HVD_TESTS_FAKES_STREAM_H_
#define HVD_TESTS_FAKES_STREAM_H_

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

namespace hvd::fake {

inline void WaitFor(const std::function<bool()>& condition) {
  while (!condition()) std::this_thread::sleep_for(std::chrono::microseconds(100));
}

// Like a GPU's stream, it runs work later and in order, blocks callers while its queue is full, and
// can't be interrupted.
class Stream {
 public:
  ~Stream() { Add(nullptr); }

  void Add(std::function<void()> work) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return queue_.size() < kCapacity; });
    queue_.push_back(std::move(work));
    changed_.notify_all();
  }
  bool dry() {
    const std::lock_guard lock(mutex_);
    return queue_.empty();
  }
  void Synchronize() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return queue_.empty(); });
  }

 private:
  static constexpr size_t kCapacity = 1024;

  void Run() {
    for (std::unique_lock lock(mutex_);; queue_.pop_front(), changed_.notify_all()) {
      changed_.wait(lock, [&] { return !queue_.empty(); });
      const std::function<void()> work = std::move(queue_.front());
      if (!work) return;
      lock.unlock();
      work();
      lock.lock();
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> queue_;
  std::jthread thread_{[this] { Run(); }};
};

}  // namespace hvd::fake

#endif  // HVD_TESTS_FAKES_STREAM_H_
