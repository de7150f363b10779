#ifndef HVD_CLIENT_RUNTIME_LANE_DRIVER_H_
#define HVD_CLIENT_RUNTIME_LANE_DRIVER_H_

#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "client/runtime/adasum_starter.h"
#include "client/runtime/completer.h"
#include "client/runtime/device_work.h"

namespace hvd {

// Keeps the process sets of which this rank is a member, and moves the bytes that are queued on
// their lanes and for the GPU. Guarded by the turn.
class LaneDriver {
 public:
  LaneDriver(const AgentLink& link, Ledger& ledger, DeviceWork& device, Completer& completer,
             AdasumStarter& adasum)
      : link_(link), ledger_(ledger), device_(device), completer_(completer), adasum_(adasum) {}

  // Also for sets without this rank, so that the ledger can say why it refuses their collectives.
  absl::Status AddSet(int id, std::vector<int> ranks);
  // The set's lanes go on until they are empty.
  void RemoveSet(int id);
  ProcessSet& FindSet(int id) const;

  // Does at most one step of each stage on each lane. Returns whether anything happened.
  bool AdvanceLanes();
  // Returns whether this rank was in any.
  bool GiveUpHuddles();
  // Queues on the GPU what waits for it. Returns whether there was anything.
  absl::StatusOr<bool> AdvanceDevice();
  // Whether any batch of the global set is unfinished. A joined rank has those without operations.
  bool has_global_work() const { return !sets_.front()->scheduled.queue.empty(); }
  // Forgets all sets and their work, without finishing any operation.
  void Clear();

 private:
  bool Advance(ProcessSet& set, LaneWork& lane);
  void Finish(const Work& work);

  const AgentLink& link_;
  Ledger& ledger_;
  DeviceWork& device_;
  Completer& completer_;
  AdasumStarter& adasum_;

  std::vector<std::shared_ptr<ProcessSet>> sets_;     // The global set is first.
  std::vector<std::shared_ptr<ProcessSet>> removed_;  // Until they have nothing in flight.
};

}  // namespace hvd

#endif  // HVD_CLIENT_RUNTIME_LANE_DRIVER_H_
