#ifndef HVD_CLIENT_RUNTIME_LEDGER_H_
#define HVD_CLIENT_RUNTIME_LEDGER_H_

#include <atomic>
#include <chrono>
#include <memory>
#include <mutex>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "client/runtime/agent_link.h"
#include "client/runtime/process_set.h"
#include "platform/checked_mutex.h"

namespace hvd {

// The collectives that this rank has in flight, by name, and all that it tells its agent.
// Thread-safe. Its lock is never held while bytes move, so submitting stays quick.
class Ledger {
 public:
  explicit Ledger(const AgentLink& link) : link_(link) {}

  struct Manner {
    bool will_wait = false;
    // For tensors on a GPU: hold requests back until they come to this many bytes, or Release().
    int64_t hold_bytes = 0;
  };
  // Meets the other members in a huddle or at a standing plan, or else tells the agent.
  absl::Status Submit(const OpPtr& op, Manner manner);
  // For an operation whose huddle has come to nothing. After an error the caller must finish it.
  absl::Status SubmitAfterHuddle(const OpPtr& op);
  // Answers a batch that is `sizes_only`, with whether the operation's outputs could be allocated.
  void SubmitAgain(Op& op);
  // Sends the requests that are held back, if the oldest has been held for `age`.
  void Release(std::chrono::milliseconds age = {});
  void Send(const RankRecord& record);
  // Goes on writing what did not fit into the ring.
  void Flush();

  // Null if there is no such set, or this rank is not a member.
  std::shared_ptr<const ProcessSet> FindSet(int id) const;
  // The operation in flight that has the same name, or null.
  OpPtr Namesake(const Op& op) const { return Find(op.request.set, op.request.name); }
  OpPtr Find(int set, const std::string& name) const;
  // Claim() and ClaimAtPlan() mark a submitted operation as scheduled, and return it, or null.
  OpPtr Claim(int set, const std::string& name);
  OpPtr ClaimAtPlan(ProcessSet& set, uint32_t plan);
  void ClaimFromHuddle(Op& op);
  // Frees the operation's name.
  void Retire(Op& op);
  // For work in flight that has no name here: sends and receives.
  void CountInFlight(int change);

  void Grant(const PlanGranted& grant);
  void Recall(const PlanRecalled& recall);
  void AddSet(int id, std::shared_ptr<ProcessSet> set);  // Null if this rank is not a member.
  // RemoveSet() and Close() return the operations that will never be scheduled.
  std::vector<OpPtr> RemoveSet(int id);
  std::vector<OpPtr> Close(const absl::Status& reason);
  // After Close(): returns every operation that is still in flight.
  std::vector<OpPtr> Abandon();

  void EndJoin();
  bool joined() const;
  // Why submissions are refused, if they are.
  absl::Status closed() const;
  int in_flight() const { return in_flight_.load(); }

 private:
  absl::Status Enter(const OpPtr& op);
  // For tensors in host memory. Returns whether the agent has been told.
  bool SubmitElsewhere(const OpPtr& op, bool will_wait);
  bool TryPlan(const OpPtr& op, bool will_wait);
  OpPtr FindLocked(int set, const std::string& name) const;
  void CountInFlightLocked(int change);
  void ReleaseLocked();
  void FlushLocked();
  void NoteRecent(const Op& op);
  TimelineState timeline() const {
    return link_.segment().host().timeline.load(std::memory_order_relaxed);
  }
  static void Collect(ProcessSet& set, Op::Stage up_to, std::vector<OpPtr>& ops);

  const AgentLink& link_;

  mutable CheckedMutex mutex_;  // Guards the rest, and the writing end of the submission ring.
  absl::flat_hash_map<int, std::shared_ptr<ProcessSet>> sets_;
  std::vector<std::shared_ptr<ProcessSet>> removed_sets_;  // While they have work in flight.
  FrameQueue unsent_;
  std::vector<OpPtr> held_;
  int64_t held_bytes_ = 0;
  std::chrono::steady_clock::time_point held_since_;
  // What kMaxInFlight limits. Adasum's steps and changes of process sets do not count.
  int callers_in_flight_ = 0;
  bool joined_ = false;
  absl::Status closed_;
  // Written under the lock, and read without it.
  std::atomic<int> in_flight_{0};
  std::atomic<bool> has_unsent_{false}, has_held_{false};
};

// The error of an operation whose set was removed before the operation could be scheduled.
absl::Status RemovedInFlight(const Op& op);

}  // namespace hvd

#endif  // HVD_CLIENT_RUNTIME_LEDGER_H_
