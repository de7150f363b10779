#ifndef HVD_CLIENT_RUNTIME_SESSION_H_
#define HVD_CLIENT_RUNTIME_SESSION_H_

#include <atomic>
#include <chrono>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>

#include "client/runtime/agent_link.h"
#include "client/runtime/device_work.h"
#include "client/runtime/executor.h"
#include "client/runtime/ledger.h"
#include "platform/fork_witness.h"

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
  // True in a forked child, which has a copy of this object, but no shared memory and no thread.
  bool inherited() const { return fork_.in_child(); }

  // `stream` produces the inputs on a GPU. Without one, any stream may.
  absl::Status Submit(const OpPtr& op, bool will_wait, std::optional<void*> stream);
  // Likewise, for a send or a receive.
  absl::Status SubmitMessage(const OpPtr& op, PostCallPtr call, bool will_wait,
                             std::optional<void*> stream);
  // Returns whether the operation is done.
  bool Wait(Op& op, Timeout timeout);
  void NoteBlocked(Op& op, const char* location);
  // See hvd_op_abandon().
  bool Abandon(Op& op, const char* reason);
  std::string MissingRanks(const Op& op) { return inherited() ? "" : executor_.MissingRanks(op); }
  absl::Status Check();
  std::optional<GpuRoute> gpu_route(int set) const { return device_.route(set); }
  // Returns once a started timeline is open, or a stopped one complete. Only rank 0's calls count.
  absl::Status ChangeTimeline(const SetTimeline& change);
  // Must come before destruction.
  void Shutdown();

 private:
  using Clock = std::chrono::steady_clock;

  // Drives the executor until `done()`, and calls `before_sleep()` whenever spinning is not enough.
  bool WorkUntil(const auto& done, const auto& before_sleep, Timeout timeout);
  absl::Status TrySubmit(const OpPtr& op, bool will_wait, std::optional<void*> stream);
  void CheckHealthIfDue(Clock::time_point now);
  bool FinishNamesake(const Op& op);
  // Returns false once it is time to sleep instead.
  bool Spin(Clock::duration idle);
  Clock::duration LongestSleep() const;
  // For a caller that stops waiting: leaves the remaining work to another thread.
  void HandOver();
  void RunProgressThread();

  const ForkWitness fork_;
  const std::unique_ptr<AgentLink> link_;
  RankBlock& block_;
  // Each of these three has its own locks.
  Ledger ledger_;
  DeviceWork device_;
  Executor executor_;
  std::atomic<Clock::time_point> next_health_check_;
  std::atomic<bool> shares_processor_ = false;  // Another thread ran during the last yield.
  std::once_flag shut_down_;
  std::mutex timeline_mutex_;  // The agent's answers to ChangeTimeline() have only one place.
  std::jthread progress_thread_;
};

}  // namespace hvd

#endif  // HVD_CLIENT_RUNTIME_SESSION_H_
