#ifndef HVD_DAEMON_EXCHANGE_LOOP_GATE_H_
#define HVD_DAEMON_EXCHANGE_LOOP_GATE_H_

#include <functional>
#include <memory>
#include <mutex>

#include "platform/event_loop.h"

namespace hvd {

// Lets an engine's threads post tasks to the event loop for as long as their generation runs. Those
// threads may outlive the generation and even the loop, so they share ownership of the gate.
class LoopGate : public std::enable_shared_from_this<LoopGate> {
 public:
  explicit LoopGate(EventLoop& loop) : loop_(&loop) {}

  // From any thread. The task is dropped if the gate closes before the loop runs it.
  void Post(std::function<void()> task) {
    const std::lock_guard lock(mutex_);
    if (loop_ == nullptr) return;
    loop_->Post([self = shared_from_this(), task = std::move(task)] {
      if (self->loop_ != nullptr) task();
    });
  }

  // From the loop's thread.
  void Close() {
    const std::lock_guard lock(mutex_);
    loop_ = nullptr;
  }

 private:
  std::mutex mutex_;
  EventLoop* loop_;  // Guarded by mutex_, but the loop's thread reads it without.
};

}  // namespace hvd

#endif  // HVD_DAEMON_EXCHANGE_LOOP_GATE_H_
