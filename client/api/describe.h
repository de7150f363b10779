#ifndef HVD_CLIENT_API_DESCRIBE_H_
#define HVD_CLIENT_API_DESCRIBE_H_

#include "absl/status/status.h"
#include "client/runtime/op.h"

namespace hvd {

// Checks a caller's request and fills in `op` from it. The checks that depend on the members of the
// process set are in FitToSet(), which the ledger calls under its lock.
absl::Status Describe(const hvd_request& request, int job_size, Op& op);

}  // namespace hvd

#endif  // HVD_CLIENT_API_DESCRIBE_H_
