#ifndef HVD_CLIENT_RUNTIME_FAREWELL_H_
#define HVD_CLIENT_RUNTIME_FAREWELL_H_

#include <memory>

#include "client/runtime/device_work.h"
#include "client/runtime/lane_driver.h"
#include "client/runtime/ledger.h"

namespace hvd {

// After a shutdown, tells the agent when this rank has finished all that was scheduled. The agents
// stay until every rank has said so. Guarded by the turn.
class Farewell {
 public:
  Farewell(Ledger& ledger, DeviceWork& device, const LaneDriver& lanes)
      : ledger_(ledger), device_(device), lanes_(lanes) {}

  // Once the schedule has announced the shutdown.
  void Expect() { due_ = true; }

  void SendIfIdle() {
    if (!due_ || ledger_.in_flight() > 0 || lanes_.has_global_work()) return;
    if (!device_.Poll().value_or(true)) return;
    due_ = false;
    auto barrier = std::make_shared<Request>(
        Request{.name = kFarewellName, .signature = {.needs_every_rank = true}});
    ledger_.Send(Item{std::move(barrier), {}});
  }

 private:
  Ledger& ledger_;
  DeviceWork& device_;
  const LaneDriver& lanes_;
  bool due_ = false;
};

}  // namespace hvd

#endif  // HVD_CLIENT_RUNTIME_FAREWELL_H_
