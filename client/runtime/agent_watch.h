#ifndef HVD_CLIENT_RUNTIME_AGENT_WATCH_H_
#define HVD_CLIENT_RUNTIME_AGENT_WATCH_H_

#include <chrono>
#include <cstdint>

#include "client/runtime/agent_link.h"

namespace hvd {

// Finds out whether the agent has died or stopped, since it can't ring a bell then. Guarded by the
// turn.
class AgentWatch {
 public:
  explicit AgentWatch(const AgentLink& link) : link_(link) {}

  // To be called many times a second while the rank waits.
  absl::Status Check();

 private:
  using Clock = std::chrono::steady_clock;

  const AgentLink& link_;
  uint32_t ticks_ = 0;  // The agent's count at the last check.
  Clock::time_point checked_;
  Clock::duration silence_{};  // How long this rank has been checking without seeing a tick.
};

}  // namespace hvd

#endif  // HVD_CLIENT_RUNTIME_AGENT_WATCH_H_
