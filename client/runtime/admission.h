#ifndef HVD_CLIENT_RUNTIME_ADMISSION_H_
#define HVD_CLIENT_RUNTIME_ADMISSION_H_

#include "absl/status/status.h"
#include "client/runtime/device_work.h"
#include "client/runtime/ledger.h"

namespace hvd {

// Admitting a collective means claiming its operation from the ledger, providing its outputs, and
// queueing it on a lane or for the GPU. The callers of these functions must have the turn.

absl::Status NeverSubmitted(const Item& item);
void Enqueue(LaneWork& lane, Work work);

absl::Status AdmitBatch(Batch& batch, ProcessSet& set, Ledger& ledger, DeviceWork& device);

// Admits the uses of standing plans that the members have committed. Returns whether there were
// any.
bool AdmitPlans(ProcessSet& set, Ledger& ledger);

}  // namespace hvd

#endif  // HVD_CLIENT_RUNTIME_ADMISSION_H_
