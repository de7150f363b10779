#ifndef HVD_CLIENT_RUNTIME_SESSION_H_
#define HVD_CLIENT_RUNTIME_SESSION_H_

#include <chrono>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>

#include "client/runtime/agent_link.h"
#include "client/runtime/device_work.h"
#include "client/runtime/executor.h"
#include "client/runtime/ledger.h"

namespace hvd {

// A rank's part in one generation. It decides which thread does the work: a caller that waits does
// it, and otherwise the progress thread, which sleeps unless somebody needs a result. Thread-safe.
class Session {
 public:
  using Timeout = std::optional<std::chrono::milliseconds>;

  static absl::StatusOr<std::shared_ptr<Session>> Open(const Hello& hello,
                                                       const std::function<bool()>& interrupted);
  explicit Session(std::unique_ptr<AgentLink> link);

  const AgentLink& link() const { return *link_; }
  // A forked child has a copy of this object, but neither its memory nor its thread.
  bool inherited() const { return getpid() != pid_; }

  absl::Status Submit(const OpPtr& op, bool will_wait, void* stream);
  // Returns whether the operation is done.
  bool Wait(Op& op, Timeout timeout);
  void NoteBlocked(Op& op, const char* location);
  absl::Status Check();
  // Returns when the file is open, or complete. Only rank 0's calls count.
  absl::Status ChangeTimeline(const SetTimeline& change);
  // Must come before destruction.
  void Shutdown();

 private:
  using Clock = std::chrono::steady_clock;

  // Drives the executor until `done()`, and calls `before_sleep()` whenever spinning is not enough.
  bool WorkUntil(const auto& done, const auto& before_sleep, Timeout timeout);
  bool FinishNamesake(const Op& op);
  // Returns false once it is time to sleep instead.
  bool Spin(Clock::duration idle) const;
  void HandOver();
  void RunProgressThread();

  const pid_t pid_;
  const std::unique_ptr<AgentLink> link_;
  RankBlock& block_;
  Ledger ledger_;
  DeviceWork device_;
  Executor executor_;
  std::once_flag shut_down_;
  std::mutex timeline_mutex_;
  std::thread progress_thread_;
};

}  // namespace hvd

#endif  // HVD_CLIENT_RUNTIME_SESSION_H_
