#include "client/runtime/agent_watch.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "platform/status_macros.h"

namespace hvd {

absl::Status AgentWatch::Check() {
  // A longer gap between checks means that this process was held up, or had nothing to wait for.
  constexpr Clock::duration kLongestGap = std::chrono::milliseconds(200);
  HVD_RETURN_IF_ERROR(link_.CheckAgent());
  const Clock::time_point now = Clock::now();
  const uint32_t ticks = link_.segment().host().agent_ticks.load();
  silence_ += std::min(now - std::exchange(checked_, now), kLongestGap);
  if (std::exchange(ticks_, ticks) != ticks) silence_ = {};
  const int64_t limit_ms = link_.welcome().silence_ms;
  if (silence_ < std::chrono::milliseconds(limit_ms)) return absl::OkStatus();
  return absl::UnavailableError(absl::StrCat("the agent on host ", link_.host(),
                                             " has been silent for ", limit_ms / 1000.0, " s"));
}

}  // namespace hvd
