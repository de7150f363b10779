// What agents, the rendezvous and the launcher tell each other, free of any encoding.
#ifndef HVD_RENDEZVOUS_MESSAGES_H_
#define HVD_RENDEZVOUS_MESSAGES_H_

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "proto/failure.h"
#include "rendezvous/generation.h"

namespace hvd::rendezvous {

using Clock = std::chrono::steady_clock;
using AgentId = int64_t;  // One connection. Never reused.

inline constexpr auto kHeartbeatPeriod = std::chrono::seconds(1);
// The C ABI's HVD_HOSTS_ADDED and HVD_HOSTS_REMOVED.
inline constexpr uint32_t kHostsAdded = 1;
inline constexpr uint32_t kHostsRemoved = 2;

// Requests: from an agent to the rendezvous. ------------------------------------------------------

struct Heartbeat {};  // The rendezvous answers with a Heartbeat.
// The worker waits for the next generation. Unless the launcher has given the rendezvous a roster,
// a generation forms when `size` workers wait.
struct Arrive {
  int64_t worker = 0;
  int size = 0;
  Variables settings;
};
// The worker has stopped waiting, or its process has ended.
struct Depart {
  int64_t worker = 0;
  std::optional<Failure> end;  // Set if its process has ended.
  bool told = false;           // Before that, the end of its generation had given it an error.
};
// A generation has ended on the agent's host.
struct Report {
  int64_t generation = 0;
  std::optional<Failure> failure;       // Empty if it ended in good order.
  std::string details;                  // For the launcher's report: the ranks' last collectives.
  std::optional<Failure> departure;     // The rank that shut down first, if any did.
  std::vector<Connection> connections;  // Only if the failure is about a connection.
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

// Notices: from the rendezvous to an agent. RendezvousEvents explains them. -----------------------

struct Formed {
  std::shared_ptr<const Generation> generation;
  int host = 0;  // In a letter, the addressee's place among the hosts.
};
struct Refused {
  int64_t worker = 0;
  absl::Status reason;
};
struct Failed {
  int64_t generation = 0;
  Failure cause;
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

// News: from the rendezvous to the launcher, which also gets Formed and Failed. -------------------

// From one host's Report.
struct HostDetails {
  int64_t generation = 0;
  std::string host;
  std::string details;
  std::optional<Failure> departure;
};
struct WorkerLost {  // Its agent saw it end, or the rendezvous has given it up.
  int64_t worker = 0;
  Failure cause;
};
struct WorkerTold {  // hvd gave it an error, so its exit will be a consequence and not a cause.
  int64_t worker = 0;
};
struct Abandoned {  // An elastic job will have no further generation.
  Failure cause;
};
struct Overdue {  // Others wait in init() for these workers.
  std::vector<int64_t> workers;
  Clock::duration waited;
};
struct Returned {  // A worker that was in a generation has called init() again.
  int64_t worker = 0;
};
struct RanksNeeded {  // The program's process sets name more ranks than the job's minimum has.
  int count = 0;
};
struct Reinstated {  // The worker was retiring, and now stays.
  int64_t worker = 0;
};
using News = std::variant<Formed, Failed, HostDetails, WorkerLost, WorkerTold, Abandoned, Overdue,
                          Returned, RanksNeeded, Reinstated>;

// What a membership wants sent, in order. A letter is a notice with the agent that it is for.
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
