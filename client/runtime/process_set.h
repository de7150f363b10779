#ifndef HVD_CLIENT_RUNTIME_PROCESS_SET_H_
#define HVD_CLIENT_RUNTIME_PROCESS_SET_H_

#include <atomic>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/node_hash_map.h"
#include "client/runtime/op.h"
#include "window/host_segment.h"
#include "window/huddle.h"
#include "window/lane.h"
#include "window/plans.h"
#include "window/set_segment.h"

namespace hvd {

// Kept while a collective of that name is in flight, or has a plan.
struct NameEntry {
  OpPtr in_flight;
  std::shared_ptr<const Item> plan_item;
  PlanId plan;
};

// Scheduled collectives that finish together.
struct Work {
  std::vector<Item> items;            // Empty for a plan, whose item the operation holds.
  absl::InlinedVector<OpPtr, 1> ops;  // By item. Null where this rank has joined.
  Pace pace;
  bool follows_other_set = false;
  uint64_t done_at = 0;  // The lane's count of passed steps at which the work is finished.

  const Item& item(size_t index) const {
    return items.empty() ? *ops[index]->plan_item : items[index];
  }
  absl::InlinedVector<Task, 1> Tasks() const {
    absl::InlinedVector<Task, 1> tasks(ops.size());
    for (size_t index = 0; index < ops.size(); ++index) {
      tasks[index].item = &item(index);
      if (ops[index]) tasks[index].operands = ops[index]->operands;
    }
    return tasks;
  }
};

struct LaneWork {
  Lane lane;
  std::deque<Work> queue;
};

// A process set of which this rank is a member.
struct ProcessSet {
  ProcessSet(int id, std::shared_ptr<const SetSegment> shared, int rank)
      : id(id),
        segment(std::move(shared)),
        member(placement().MemberOf(rank)),
        seat(placement().SeatOf(rank)),
        scheduled{{placement(), segment->window(SetSegment::Lane::kScheduled), seat}, {}},
        planned{{placement(), segment->window(SetSegment::Lane::kPlanned), seat}, {}},
        huddled{{placement(), segment->window(SetSegment::Lane::kHuddled), seat}, {}} {
    if (HuddleBlock* block = segment->huddle()) huddle.emplace(*block, seat, placement().size());
  }

  const Placement& placement() const { return segment->placement(); }
  // Tells the other members on this host that they have work.
  void NotifyOthers(const HostSegment& host) const;

  const int id;
  const std::shared_ptr<const SetSegment> segment;
  const int member, seat;

  // Guarded by the ledger's lock.
  absl::node_hash_map<std::string, NameEntry> names;
  absl::flat_hash_map<int, std::string> name_of_plan_slot;
  absl::flat_hash_map<uint32_t, OpPtr> waiting_at_plan;  // By PlanId::packed().
  uint64_t unnamed_count = 0;
  int waiting_elsewhere = 0;  // Operations on host tensors that wait for the agent, or at a plan.

  // While `in_huddle` is false, the ledger's lock guards the other two. While it is true, the turn
  // does.
  std::atomic<bool> in_huddle{false};
  std::optional<Huddle> huddle;  // Empty if the set spans hosts.
  OpPtr huddling;

  // Guarded by the executor's turn.
  LaneWork scheduled, planned, huddled;
  uint64_t plans_admitted = 0;
};

// Checks what depends on the set's members: roots, splits and limits. Fills in equal splits.
absl::Status FitToSet(const Placement& placement, Op& op);

}  // namespace hvd

#endif  // HVD_CLIENT_RUNTIME_PROCESS_SET_H_
