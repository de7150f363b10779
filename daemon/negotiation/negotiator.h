#ifndef HVD_DAEMON_NEGOTIATION_NEGOTIATOR_H_
#define HVD_DAEMON_NEGOTIATION_NEGOTIATOR_H_

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "daemon/negotiation/host_tree.h"
#include "daemon/negotiation/merger.h"
#include "daemon/negotiation/scheduler.h"
#include "daemon/negotiation/stall_watch.h"
#include "daemon/negotiation/swap.h"

namespace hvd {

struct NegotiationOptions {
  int64_t fusion_bytes = 128 << 20;
  StallLimits stall{.warning = 240};
  RouteOptions routes;
  int64_t silence_ticks = 16;  // A neighbour that is silent for longer is given up.
};

// One agent's part in negotiating one generation. Pure: events in, actions out. What its ranks have
// all submitted climbs the tree, and the root's schedule comes down it.
class Negotiator {
 public:
  struct Delivery {
    Entry entry;
    // For a Refusal, the local ranks that had submitted it. For an Overdue, those that wait for it.
    std::vector<int> concerned;
  };
  struct Actions {
    std::vector<std::pair<int, Message>> messages;  // To neighbouring hosts.
    std::vector<Delivery> deliveries;               // Never a Clash, which comes as a Refusal.
    std::vector<std::string> warnings;
    std::optional<Failure> failure;  // No action follows a failure, or a Finished.
  };
  struct LocalWait {
    Blocked on;
    int64_t since = 0;  // In ticks.
  };

  Negotiator(std::shared_ptr<const HostTree> tree, int host, NegotiationOptions options);

  std::vector<int> Neighbours() const;
  bool ended() const { return ended_; }
  bool closing() const { return departure_.has_value(); }
  // Names the rank whose shutdown is closing the generation.
  const std::optional<Failure>& departure() const { return departure_; }
  int64_t silent_ticks(int host) const { return neighbours_.at(host).silent_ticks; }
  bool any_joined() const { return merger_.joined_count() > 0; }
  int64_t tick() const { return tick_; }
  const LocalWait& wait_of(int local_rank) const { return waits_[local_rank]; }
  // Null except at the root.
  Scheduler* scheduler() const { return scheduler_.get(); }

  // From local ranks.
  void Submit(int local_rank, Item item, Cargo cargo = {});
  void Leave(int local_rank);
  void UseDevice(int local_rank, RankDevice device);
  void Report(int local_rank, RouteVerdict verdict);
  void Block(int local_rank, Blocked on);
  // From neighbours.
  void Receive(int host, Message message);
  // Some bytes have come, though perhaps no whole message.
  void Hear(int host) { neighbours_.at(host).silent_ticks = 0; }

  void Tick();
  // The waiting so far does not count towards a warning or a failure.
  void ExcuseStalls() { excused_until_ = tick_ + 1; }
  // Ends the generation with a failure that was found on this host.
  void Blame(Failure failure);
  // Ends the generation with a failure that already has its reporter. Only the first one counts.
  void Fail(Failure failure);
  // Call it when no more events are at hand, which is what lets collectives be fused.
  // See Scheduler::Flush() for `keep_below`.
  Actions TakeActions(int64_t keep_below = 0);

 private:
  struct Neighbour {
    int source = -1;  // Its number among the merger's sources. -1 for the parent.
    int64_t silent_ticks = 0;
    Pulse pulse;
  };

  absl::Status Handle(Neighbour& from, Message& message);
  absl::Status Merge(int source, Ready ready);
  absl::Status Join(int source, int rank);
  absl::Status TakeOffer(RootHalf offer);
  void SendUp(Message message);
  void PassOnComplete();
  void ApplyScheduled();
  absl::Status Apply(Entry entry);
  absl::Status Admit(const Batch& batch, bool& was_swapped);
  absl::Status Refuse(const Refusal& refusal, Delivery& delivery);
  Pulse Survey() const;
  void Judge(Pulse& pulse);

  const std::shared_ptr<const HostTree> tree_;
  const int host_, parent_;
  const std::vector<int> local_ranks_;  // They come first among the merger's sources.
  const NegotiationOptions options_;
  Merger merger_;
  std::map<int, Neighbour> neighbours_;
  std::unique_ptr<Scheduler> scheduler_;
  std::optional<Swap> swap_;  // On the second of two hosts.
  StallWatch stall_watch_;
  std::vector<LocalWait> waits_;
  std::vector<Ready> complete_;
  // How many clashes had passed here when each name was last in one.
  std::map<std::pair<int, std::string>, int64_t> clashed_;
  int64_t clashes_ = 0;
  int64_t tick_ = 0;
  int64_t excused_until_ = 0;
  int64_t stale_until_ = 0;  // The tick by which findings will reflect the last clash.
  std::optional<Failure> departure_;
  bool ended_ = false;
  Actions actions_;
};

}  // namespace hvd

#endif  // HVD_DAEMON_NEGOTIATION_NEGOTIATOR_H_
