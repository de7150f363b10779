#ifndef HVD_CLIENT_RUNTIME_EXECUTOR_H_
#define HVD_CLIENT_RUNTIME_EXECUTOR_H_

#include <atomic>
#include <vector>

#include "client/runtime/adasum_starter.h"
#include "client/runtime/agent_watch.h"
#include "client/runtime/completer.h"
#include "client/runtime/farewell.h"
#include "client/runtime/lane_driver.h"
#include "client/runtime/schedule_reader.h"
#include "client/runtime/turn.h"

namespace hvd {

// Carries out the schedule and the standing plans, by running its parts in order. Any thread may
// call it: each method takes the turn, which guards all the parts.
class Executor {
 public:
  Executor(const AgentLink& link, Ledger& ledger, DeviceWork& device);

  // Before the first Drive().
  absl::Status AddGlobalSet();
  // Does a little of whatever can be done, without waiting. Returns whether there was anything.
  bool Drive();
  // For sends and receives: see Messenger.
  absl::Status SubmitMessage(const OpPtr& op, PostCallPtr call);
  void NoteBlockedMessage(const Op& op, std::string location);
  // Whether others may be waiting for a Drive(), even if nothing is in flight here. Takes no turn.
  bool has_mail() const { return messenger_.summoned() || schedule_.has_unread(); }
  // Looks for the faults that ring no bell: a dead agent and a failed GPU. Returns whether the GPU
  // has done all that it was given.
  bool CheckHealth();
  // Takes calls that wait in a huddle to the agent, which finds out what is stuck and why.
  void GiveUpHuddles();
  // Withdraws a receive. For the rest, see DetachFromCaller(). False for an operation that is done.
  bool Detach(Op& op);
  std::string MissingRanks(const Op& op);
  // Fails every operation in flight with `reason`, and refuses later ones.
  void End(const absl::Status& reason);
  // Like End(), for a fault of this rank. Tells the agent, which fails the whole generation.
  void Abort(const absl::Status& fault);
  // After the end: gives back the GPU, whose stream may be waiting for ranks that are gone.
  void DrainDevice();
  bool ended() const { return ended_.load(); }

 private:
  bool DriveLocked();
  void EndLocked(const absl::Status& reason);
  void AbortLocked(const absl::Status& fault);

  const AgentLink& link_;
  Ledger& ledger_;
  DeviceWork& device_;

  TurnLock turns_;
  Completer completer_;
  AdasumStarter adasum_;
  LaneDriver lanes_;
  Farewell farewell_;
  Messenger messenger_;
  ScheduleReader schedule_;
  AgentWatch agent_;
  // After the end: operations that fail only once the GPU has let go of their tensors.
  std::vector<OpPtr> on_gpu_;
  std::atomic<bool> ended_{false};  // Written with the turn, and read without it.
};

}  // namespace hvd

#endif  // HVD_CLIENT_RUNTIME_EXECUTOR_H_
