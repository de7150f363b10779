// What agents, the rendezvous and the launcher tell each other, free of any encoding.
#ifndef HVD_RENDEZVOUS_MESSAGES_H_
#define HVD_RENDEZVOUS_MESSAGES_H_

#include <chrono>
#include <cstdint>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "rendezvous/generation.h"

namespace hvd::rendezvous {

using Clock = std::chrono::steady_clock;
using AgentId = int64_t;  // One connection. Never reused.

inline constexpr auto kHeartbeatPeriod = std::chrono::seconds(1);
// The C ABI's HVD_HOSTS_ADDED and HVD_HOSTS_REMOVED.
inline constexpr uint32_t kHostsAdded = 1;
inline constexpr uint32_t kHostsRemoved = 2;

// From an agent. RendezvousClient explains them.
struct Heartbeat {};  // Answered in kind.
struct Arrive {
  int64_t worker = 0;
  int size = 0;
  Variables settings;
};
struct Depart {
  int64_t worker = 0;
  std::string cause;
};
struct Report {
  int64_t generation = 0;
  std::string cause;
  std::string details;
  std::string shutdown;
};
struct SetKey {
  int64_t generation = 0;
  std::string key;
  std::string value;
};
struct GetKey {
  int64_t generation = 0;
  std::string key;
};
struct Goodbye {};  // Tells an agent that leaves from one that dies.
using Request = std::variant<Heartbeat, Arrive, Depart, Report, SetKey, GetKey, Goodbye>;

// To an agent. RendezvousEvents explains them.
struct Formed {
  std::shared_ptr<const Generation> generation;
};
struct Refused {
  int64_t worker = 0;
  absl::Status reason;
};
struct Failed {
  int64_t generation = 0;
  std::string cause;
};
struct HostsUpdated {
  int64_t generation = 0;
  uint32_t updates = 0;
};
struct Value {
  int64_t generation = 0;
  std::string key;
  absl::StatusOr<std::string> value;
};
using Notice = std::variant<Heartbeat, Formed, Refused, Failed, HostsUpdated, Value>;

// To the launcher, which also hears Formed and Failed.
struct HostDetails {
  int64_t generation = 0;
  std::string host;
  std::string details;
  std::string shutdown;  // What its ranks were told, if the generation ended in good order.
};
struct WorkerLost {
  int64_t worker = 0;
  std::string cause;
};
struct Abandoned {  // An elastic job will have no further generation.
  std::string cause;
};
struct Overdue {  // Others wait in init() for these workers.
  std::vector<int64_t> workers;
  Clock::duration waited;
};
struct Returned {  // A worker that was in a generation has called init() again.
  int64_t worker = 0;
};
using News = std::variant<Formed, Failed, HostDetails, WorkerLost, Abandoned, Overdue, Returned>;

// What a state machine wants sent, in order.
struct Actions {
  struct Letter {
    AgentId agent;
    Notice notice;
  };
  std::vector<Letter> letters;
  std::vector<News> news;
};

// For std::visit.
template <typename... Functions>
struct Cases : Functions... {
  using Functions::operator()...;
};
template <typename... Functions>
Cases(Functions...) -> Cases<Functions...>;

}  // namespace hvd::rendezvous

#endif  // HVD_RENDEZVOUS_MESSAGES_H_
