#include "launcher/job/discovery.h"

#include <thread>

#include "absl/strings/str_cat.h"
#include "launcher/system/environment.h"

namespace hvd::launcher {

std::optional<absl::StatusOr<HostList>> Discovery::Poll(Clock::time_point now) {
  constexpr auto kPeriod = std::chrono::seconds(1);
  constexpr auto kTimeout = std::chrono::seconds(60);
  if (!run_) {
    if (now < next_run_) return std::nullopt;
    next_run_ = now + Scaled(kPeriod, time_scale_);
    run_.emplace(std::vector<std::string>{"/bin/sh", "-c", options_.discovery_script},
                 options_.environment, kTimeout);
  }
  const std::optional<absl::StatusOr<std::string>> output = run_->Poll();
  if (!output) return std::nullopt;
  run_.reset();
  absl::StatusOr<HostList> hosts =
      output->ok() ? ParseHosts(**output, options_.default_slots, /*add_repeats=*/false)
                   : output->status();
  if (hosts.ok()) return hosts;
  return absl::UnavailableError(absl::StrCat("the discovery script '", options_.discovery_script,
                                             "' failed: ", hosts.status().message()));
}

absl::StatusOr<HostList> Discovery::Wait() {
  while (true) {
    if (auto hosts = Poll(Clock::now())) return *std::move(hosts);
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
}

}  // namespace hvd::launcher
