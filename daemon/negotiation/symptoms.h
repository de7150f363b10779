#ifndef HVD_DAEMON_NEGOTIATION_SYMPTOMS_H_
#define HVD_DAEMON_NEGOTIATION_SYMPTOMS_H_

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "proto/failure.h"

namespace hvd {

// What one agent has seen go wrong between hosts. A connection usually breaks because something
// else has failed, of which word is on its way. So such an error is only a symptom, and becomes the
// cause if no better one comes within a grace. Pure: times are the agent's ticks.
class Symptoms {
 public:
  static constexpr int64_t kGraceTicks = 4;

  void Add(Failure symptom, int64_t tick);
  // The first symptom, once its grace is over.
  std::optional<Failure> Due(int64_t tick) const;

  void NoteConnection(const Connection& connection, int64_t tick);
  // What the rendezvous needs to find the host at fault, when the generation ends at `tick`.
  // `accused` is the peer that this agent itself has blamed for that end, if any.
  std::vector<Connection> Evidence(int64_t tick, const std::string& accused) const;

 private:
  struct History {
    bool worked = false;
    std::optional<int64_t> broke_at;
  };

  std::optional<Failure> first_;
  int64_t first_tick_ = 0;
  std::map<std::pair<std::string, bool>, History> connections_;  // By peer and `opened_here`.
};

}  // namespace hvd

#endif  // HVD_DAEMON_NEGOTIATION_SYMPTOMS_H_
