#ifndef HVD_DAEMON_RANKS_PLAN_TABLE_H_
#define HVD_DAEMON_RANKS_PLAN_TABLE_H_

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "window/plans.h"
#include "window/set_segment.h"

namespace hvd {

// The agent's side of one set's standing plans: which collectives get one, and what becomes of the
// ranks that were waiting at one when it was revoked.
class PlanTable {
 public:
  // A rank that was waiting at a revoked plan. It counts as having submitted `item`.
  struct Recall {
    int local_rank = 0;
    PlanRecalled record;
    Item item;
  };
  using Recalls = std::vector<Recall>;

  // A set that can't have plans gets none, whatever the capacity.
  PlanTable(std::shared_ptr<const SetSegment> segment, int capacity);

  // For a collective that is being scheduled. Grants a plan if the same name, signature and rows
  // have been scheduled before.
  std::optional<PlanGranted> Consider(const Item& item, Recalls& recalls);
  void Revoke(const std::string& name, Recalls& recalls);
  void RevokeAll(Recalls& recalls);
  // Revokes the plans at which the same ranks were waiting at the last call, so that negotiation
  // sees what is stuck.
  void RevokeStale(Recalls& recalls);

 private:
  struct Slot {
    Item item;  // Has no request while the slot is free.
    uint16_t epoch = 0;
    uint64_t waiting = 0;  // The seats that waited here at the last RevokeStale().
  };

  bool SeenBefore(const Item& item);
  int TakeSlot(Recalls& recalls);
  void RevokeSlot(int index, Recalls& recalls);

  const std::shared_ptr<const SetSegment> segment_;
  const int capacity_;
  std::vector<Slot> slots_;
  std::vector<int> free_;
  int next_to_evict_ = 0;
  absl::flat_hash_map<std::string, int> slot_of_;
  std::vector<size_t> seen_;  // Hashes of recently scheduled items, in buckets.
};

}  // namespace hvd

#endif  // HVD_DAEMON_RANKS_PLAN_TABLE_H_
