#ifndef HVD_CLIENT_RUNTIME_TURN_H_
#define HVD_CLIENT_RUNTIME_TURN_H_

#include <functional>
#include <utility>
#include <vector>

#include "platform/checked_mutex.h"

namespace hvd {

// The executor's lock. A thread that holds it "has the turn". It may take the ledger's lock too,
// but no thread takes the two in the other order.
class TurnLock {
 public:
  // One thread's hold on the lock.
  class Turn {
   public:
    explicit Turn(TurnLock& lock) : lock_(lock) { lock_.mutex_.lock(); }
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn() {
      const std::vector<std::function<void()>> calls = std::exchange(lock_.after_turn_, {});
      lock_.mutex_.unlock();
      for (const auto& call : calls) call();
    }

   private:
    TurnLock& lock_;
  };

  // For the thread that has the turn. It runs `call` once it has released the lock, so `call` may
  // submit collectives.
  void AfterTurn(std::function<void()> call) {
    CheckHeld();
    after_turn_.push_back(std::move(call));
  }
  // In the sanitizer builds, aborts unless this thread has the turn.
  void CheckHeld() const { mutex_.CheckHeld(); }

 private:
  CheckedMutex mutex_;
  std::vector<std::function<void()>> after_turn_;  // Guarded by mutex_.
};

using Turn = TurnLock::Turn;

}  // namespace hvd

#endif  // HVD_CLIENT_RUNTIME_TURN_H_
