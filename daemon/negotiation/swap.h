#ifndef HVD_DAEMON_NEGOTIATION_SWAP_H_
#define HVD_DAEMON_NEGOTIATION_SWAP_H_

#include <optional>

#include "absl/status/statusor.h"
#include "daemon/negotiation/host_tree.h"
#include "daemon/negotiation/merger.h"

namespace hvd {

// In a job of two hosts, a small collective need not go to the root and back. The root offers its
// ranks' parcels as soon as it has them, so the two hosts' messages cross. Each then has both
// halves, and comes to the same batch by the same rules. The root sends no batch for an offer that
// has been taken, and answers every other as usual.
//
// This is the side of the host that is not the root.
class Swap {
 public:
  explicit Swap(const HostTree& tree);

  // Each returns the batch once the halves are there and fit. An error is the root's fault.
  absl::StatusOr<std::optional<Batch>> AddOffer(Ready offer) { return Add(0, std::move(offer)); }
  std::optional<Batch> AddOwn(Ready own) { return Add(1, std::move(own)).value_or(std::nullopt); }
  // For every entry of the schedule, once it has been checked.
  void Follow(const Entry& entry);

 private:
  absl::StatusOr<std::optional<Batch>> Add(int host, Ready half);

  Merger halves_;
};

}  // namespace hvd

#endif  // HVD_DAEMON_NEGOTIATION_SWAP_H_
