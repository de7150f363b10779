// A rank's part in a small collective between hosts, whose bytes ride with its request and come
// back with its batch.
#ifndef HVD_CLIENT_RUNTIME_RIDING_H_
#define HVD_CLIENT_RUNTIME_RIDING_H_

#include <optional>

#include "client/runtime/completer.h"
#include "client/runtime/ledger.h"

namespace hvd {

// The parcel to send with the request of a blocking call, if it is small enough. If any member
// sends none, the collective is scheduled as usual.
std::optional<Parcel> ParcelToRide(const ProcessSet& set, const Op& op);

// For a batch with cargo. The caller must have the turn.
absl::Status FinishFromCargo(const Batch& batch, const ProcessSet& set, Ledger& ledger,
                             Completer& completer);

}  // namespace hvd

#endif  // HVD_CLIENT_RUNTIME_RIDING_H_
