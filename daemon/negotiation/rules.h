// Which collectives can be carried out. The root refuses the others, and no agent accepts them.
#ifndef HVD_DAEMON_NEGOTIATION_RULES_H_
#define HVD_DAEMON_NEGOTIATION_RULES_H_

#include "absl/status/status.h"
#include "daemon/negotiation/messages.h"

namespace hvd {

// For the root: whether the members' claims make one collective that can run.
absl::Status CheckClaims(const Ready& ready, const RankSet& members);
// For everybody: whether a batch is one that the root could have scheduled.
absl::Status CheckBatch(const Batch& batch, const RankSet& members);
// Whether the list is ascending, and holds only ranks of a job of that size.
bool IsRankList(std::span<const int> ranks, int job_size);
// Whether two collectives may share a batch.
bool CanFuse(const Request& a, const Request& b);

}  // namespace hvd

#endif  // HVD_DAEMON_NEGOTIATION_RULES_H_
