#include "client/runtime/demand.h"

namespace hvd {

void Urge(const AgentLink& link, Op& op) {
  if (op.flags.fetch_or(Op::kUrgent) & (Op::kUrgent | Op::kDone)) return;
  link.segment().host().demand.fetch_add(1);
  WakePeers(link);
}

void WakePeers(const AgentLink& link) {
  const HostSegment& segment = link.segment();
  for (int local_rank = 0; local_rank < link.topology().local_size; ++local_rank) {
    // A peer with a waiting caller has already done all that it can, and is left asleep.
    const RankBlock& block = segment.rank(local_rank);
    if (block.callers.load() == 0) segment.Notify(local_rank);
    if (!block.submissions.empty()) segment.WakeAgent();
  }
}

}  // namespace hvd
