#ifndef HVD_DAEMON_NEGOTIATION_SCHEDULER_H_
#define HVD_DAEMON_NEGOTIATION_SCHEDULER_H_

#include <deque>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "daemon/negotiation/host_tree.h"
#include "daemon/negotiation/messages.h"
#include "daemon/negotiation/route_trials.h"

namespace hvd {

// The root's part: turns what all members have submitted into the job's one schedule.
class Scheduler {
 public:
  Scheduler(const HostTree& tree, int64_t fusion_bytes, RouteOptions routes = {});

  void set_fusion_bytes(int64_t bytes) { fusion_bytes_ = bytes; }
  void set_pace(Pace pace) { pace_ = pace; }

  // A collective that can run waits for Flush(), and so for others to be fused with.
  void Add(Ready ready);
  void AddDevice(RankDevice device) { trials_.AddDevice(std::move(device)); }
  void Hear(const RouteVerdict& verdict);
  void Tick();
  void FindSet(const SetWanted& wanted);
  void EndJoin(int last_rank);
  void ShutDown(int rank);
  // Schedules all that waits, except fusible host tensors that total less than `keep_below` bytes.
  void Flush(int64_t keep_below = 0);
  bool has_waiting() const { return !open_.empty(); }

  std::vector<Entry> TakeEntries() { return std::exchange(entries_, {}); }
  RouteTrials::Findings TakeFindings() { return trials_.TakeFindings(); }

 private:
  struct Set {
    RankSet members;
    bool asked_alone = false;  // Shared by all who ask for these ranks, and never removed.
    // The collectives that will be added again: their sizes are out (see Batch::sizes_only), or
    // they wait for a trial. They count as scheduled, so the set's removal and a shutdown wait for
    // them.
    std::set<std::string> pending;
    std::optional<Ready> held_removal;
  };
  struct OpenBatch {
    Batch batch;
    int64_t bytes = 0;
    size_t tensors = 0;
  };

  absl::Status Schedule(Ready& ready, Set& set);
  absl::StatusOr<int> AddSet(const std::vector<int>& ranks, bool asked_alone);
  void AddPairSet(const std::vector<int>& ranks);
  absl::Status RemoveSet(const Request& request);
  void AppendTrialEntries();
  // Adds again what waits for a trial, if one has ended.
  void FollowTrials();
  void ReleaseWhatWaitedFor(Set& set);
  void SendShutdownIfDue();
  // Notes a batch of the set on GPUs. Returns whether any member's last one was of another set.
  bool SwitchGpusTo(int set);
  void Fuse(Item item);
  // Schedules the entry after all the collectives that are ready.
  void Append(Entry entry);

  const HostTree& tree_;
  int64_t fusion_bytes_;
  Pace pace_;
  std::map<int, Set> sets_;
  std::deque<int> freed_ids_;
  std::set<std::pair<int, int>> pairs_;  // The members of those sets for which IsPairSet() holds.
  RouteTrials trials_;
  std::vector<Ready> held_for_trials_;
  std::optional<int> held_join_;  // Joined ranks must first take part in those.
  int last_set_on_gpus_ = -1;
  std::vector<int> last_set_on_gpu_of_rank_;
  std::vector<OpenBatch> open_;
  std::vector<Entry> entries_;
  bool closing_ = false;
  std::optional<Closing> held_shutdown_;
};

}  // namespace hvd

#endif  // HVD_DAEMON_NEGOTIATION_SCHEDULER_H_
