#ifndef HVD_PLATFORM_EVENT_LOOP_H_
#define HVD_PLATFORM_EVENT_LOOP_H_

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "platform/fd.h"
#include "platform/thread_owner.h"

namespace hvd {

// A signal is an eventfd. Any process that holds it can raise it, which makes it readable.
Fd MakeSignal();
void RaiseSignal(int fd);
void ClearSignal(int fd);

// Runs callbacks as descriptors become ready, on the thread that constructed it.
class EventLoop {
 public:
  // Watches a descriptor. Declare the Watch after the descriptor, so that it is destroyed first.
  class Watch {
   public:
    Watch(EventLoop& loop, int fd, std::function<void()> on_ready);
    Watch(const Watch&) = delete;
    Watch& operator=(const Watch&) = delete;
    ~Watch();
    // While `wanted`, the callback also runs whenever the descriptor has room for writing.
    void WantWritable(bool wanted);

   private:
    EventLoop& loop_;
    const int fd_;
    const uint64_t id_;
    bool writable_ = false;
  };

  EventLoop();

  // Queues `task` to run on the loop's thread. The only method that other threads may call.
  void Post(std::function<void()> task);
  // Sleeps until a descriptor is ready, a task is posted or the time is up, and runs the callbacks.
  void RunOnce(int timeout_ms);
  // State that belongs to the loop's thread checks its callers with this.
  const ThreadOwner& owner() const { return owner_; }

 private:
  void RunPosted();

  ThreadOwner owner_;
  Fd epoll_;
  uint64_t next_id_ = 0;
  std::map<uint64_t, std::shared_ptr<std::function<void()>>> callbacks_;
  std::mutex mutex_;
  std::vector<std::function<void()>> posted_;  // Guarded by mutex_.
  Fd posted_signal_;
  Watch posted_watch_;
};

}  // namespace hvd

#endif  // HVD_PLATFORM_EVENT_LOOP_H_
