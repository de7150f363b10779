#ifndef HVD_LAUNCHER_JOB_DISCOVERY_H_
#define HVD_LAUNCHER_JOB_DISCOVERY_H_

#include <optional>

#include "absl/status/statusor.h"
#include "launcher/options/hosts.h"
#include "launcher/options/options.h"
#include "launcher/system/child.h"

namespace hvd::launcher {

// Runs the host discovery script, again and again.
class Discovery {
 public:
  explicit Discovery(const Options& options, double time_scale = 1)
      : options_(options), time_scale_(time_scale) {}

  // Never blocks. Has a result when a run has just ended.
  std::optional<absl::StatusOr<HostList>> Poll(Clock::time_point now);
  absl::StatusOr<HostList> Wait();

 private:
  const Options& options_;
  const double time_scale_;
  std::optional<Errand> run_;
  Clock::time_point next_run_;
};

}  // namespace hvd::launcher

#endif  // HVD_LAUNCHER_JOB_DISCOVERY_H_
