// Under another launcher, a script may run one program after another as the same ranks, and some
// ranks get to the next program while others are still in the last. Their requests wait here.
#ifndef HVD_RENDEZVOUS_SUCCESSION_H_
#define HVD_RENDEZVOUS_SUCCESSION_H_

#include <cstdint>
#include <iterator>
#include <set>
#include <utility>
#include <vector>

#include "rendezvous/messages.h"

namespace hvd::rendezvous {

class Succession {
 public:
  using Requests = std::vector<std::pair<AgentId, Request>>;

  void NoteEnd(int64_t worker) { ended_.insert(worker); }

  // Keeps the request if the worker's process has ended, since it then comes from the next one.
  bool Holds(AgentId agent, int64_t worker, const Request& request) {
    if (!ended_.contains(worker)) return false;
    held_.emplace_back(agent, request);
    return true;
  }

  void Forget(AgentId agent) {
    std::erase_if(held_, [&](const auto& it) { return it.first == agent; });
  }

  bool HaveAllEnded(int size) const { return size > 0 && std::ssize(ended_) >= size; }

  // Starts the next program. Returns what it has asked for so far, in order.
  Requests Advance() {
    ended_.clear();
    return std::exchange(held_, {});
  }

 private:
  std::set<int64_t> ended_;
  Requests held_;
};

}  // namespace hvd::rendezvous

#endif  // HVD_RENDEZVOUS_SUCCESSION_H_
