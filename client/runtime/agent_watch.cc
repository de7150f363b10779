#include "client/runtime/agent_watch.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "platform/status_macros.h"

namespace hvd {

absl::Status AgentWatch::Check() {
  // A longer gap between checks means that this process was held up, or had nothing to wait for.
  constexpr Clock::duration kLongestGap = std::chrono::milliseconds(200);
  HVD_RETURN_IF_ERROR(link_.CheckAgent());
  // Ranks notice a loss at different times. The first one frees the streams of all, which then run
  // on without their data.
  if (link_.segment().host().streams_released.load()) {
    return absl::UnavailableError(absl::StrCat("another rank has given up on the agent on host ",
                                               link_.host(), ", which cut work on GPUs short"));
  }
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
