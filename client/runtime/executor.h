#ifndef HVD_CLIENT_RUNTIME_EXECUTOR_H_
#define HVD_CLIENT_RUNTIME_EXECUTOR_H_

#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "client/runtime/device_work.h"
#include "client/runtime/ledger.h"

namespace hvd {

// Carries out the schedule and the standing plans. Any thread may drive it; they take turns.
class Executor {
 public:
  Executor(const AgentLink& link, Ledger& ledger, DeviceWork& device)
      : link_(link), ledger_(ledger), device_(device) {}

  absl::Status AddSet(int id, std::vector<int> ranks);
  // Does a little of whatever can be done, without waiting. Returns whether there was anything.
  bool Drive();
  // Looks for the faults that nobody rings a bell for: a dead agent, a failed GPU.
  // Returns whether the GPU has done all that it was given.
  bool CheckHealth();
  // Fails all that is in flight. `ours` says that the agent has yet to hear of the reason.
  void End(const absl::Status& reason, bool ours);
  // Once ended: gives back the GPU, whose stream may be waiting for ranks that are gone.
  void DrainDevice();
  bool ended() const { return ended_.load(); }

  // Has all the host's ranks, and its agent, work on until this operation is done.
  void Urge(Op& op);
  void WakePeers() const;

 private:
  class Turn;

  bool DriveLocked();
  bool AdvanceDevice();
  bool ReadSchedule();
  absl::Status Apply(AgentRecord& record);
  absl::Status Admit(Batch& batch);
  void ApplySetRemoved(int id);
  const std::shared_ptr<ProcessSet>& FindSet(int id) const;
  bool AdmitPlans(ProcessSet& set);
  static void Enqueue(LaneWork& lane, Work work);
  bool Advance(ProcessSet& set, LaneWork& lane);
  void SayFarewellIfIdle();
  absl::Status CheckAgent();
  void EndLocked(const absl::Status& reason, bool ours);

  void BeginAdasum(const Item& item, const OpPtr& op);
  void FinishNamed(const char* name, int64_t value, const absl::Status& status = {});
  void Finish(const Work& work);
  void Finish(const OpPtr& op, const absl::Status& status);

  const AgentLink& link_;
  Ledger& ledger_;
  DeviceWork& device_;

  std::mutex mutex_;
  FrameQueue schedule_;
  std::vector<std::shared_ptr<ProcessSet>> sets_;     // Those of which this rank is a member.
  std::vector<std::shared_ptr<ProcessSet>> removed_;  // Until they have nothing in flight.
  std::vector<std::function<void()>> after_turn_;     // Run once the lock is released.
  // How long this rank has been awake while its agent did not tick.
  uint32_t agent_ticks_ = 0;
  std::chrono::steady_clock::duration agent_silence_{};
  std::chrono::steady_clock::time_point agent_checked_;
  bool closing_ = false, said_farewell_ = false;
  std::atomic<bool> ended_{false};
};

}  // namespace hvd

#endif  // HVD_CLIENT_RUNTIME_EXECUTOR_H_
