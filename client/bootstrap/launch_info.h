#ifndef HVD_CLIENT_BOOTSTRAP_LAUNCH_INFO_H_
#define HVD_CLIENT_BOOTSTRAP_LAUNCH_INFO_H_

#include <functional>
#include <optional>
#include <span>

#include "absl/status/statusor.h"
#include "proto/records.h"

namespace hvd {

// Who this process is, and its settings, from what its launcher left in the environment. With a
// `subset` of the launcher's ranks, those form a job of their own. It may wait for the rendezvous.
absl::StatusOr<Hello> HelloFromEnvironment(std::optional<std::span<const int32_t>> subset,
                                           const std::function<bool()>& interrupted);

}  // namespace hvd

#endif  // HVD_CLIENT_BOOTSTRAP_LAUNCH_INFO_H_
