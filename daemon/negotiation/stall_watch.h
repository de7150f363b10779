#ifndef HVD_DAEMON_NEGOTIATION_STALL_WATCH_H_
#define HVD_DAEMON_NEGOTIATION_STALL_WATCH_H_

#include <optional>
#include <string>
#include <vector>

#include "daemon/negotiation/host_tree.h"
#include "daemon/negotiation/merger.h"

namespace hvd {

// In ticks. 0 is never.
struct StallLimits {
  int64_t warning = 0;
  int64_t failure = 0;
};

// Adds one subtree's findings to another's, and keeps the sum small.
void MergePulse(Pulse& into, const Pulse& from);

// The root's judgement of what is stuck in the whole job.
class StallWatch {
 public:
  struct Verdict {
    std::vector<std::string> warnings;
    std::vector<Clash> clashes;
    std::vector<Overdue> overdue;
    std::optional<Failure> failure;
  };

  StallWatch(const HostTree& tree, const Merger& sets, StallLimits limits)
      : tree_(tree), sets_(sets), limits_(limits) {}

  // Once a tick.
  Verdict Judge(const Pulse& pulse, int64_t tick);

 private:
  RankSet Missing(const Stall& stall, const Pulse& pulse) const;
  // One of `ranks` on each of the first few hosts that have any.
  std::vector<Suspect> SuspectsAmong(const RankSet& ranks) const;
  std::vector<Clash> FindClashes(const Pulse& pulse) const;
  std::vector<Overdue> FindOverdue(const Pulse& pulse) const;
  std::string ListMissing(const Pulse& pulse, int64_t age) const;
  std::string ListWaits(const Pulse& pulse) const;

  const HostTree& tree_;
  const Merger& sets_;
  const StallLimits limits_;
  int64_t next_warning_ = 0;
  int64_t deadlocked_ticks_ = 0;
};

}  // namespace hvd

#endif  // HVD_DAEMON_NEGOTIATION_STALL_WATCH_H_
