#ifndef HVD_DAEMON_TREE_PROBES_H_
#define HVD_DAEMON_TREE_PROBES_H_

#include <list>
#include <optional>
#include <string>

#include "daemon/negotiation/symptoms.h"
#include "platform/event_loop.h"
#include "rendezvous/generation.h"

namespace hvd {

// Trial connections from one agent to the next two hosts. NCCL and oneCCL do not say which peer
// they have lost, so these give the rendezvous its evidence: a host behind a firewall fails two
// probes, and every other host at most one. For the event loop's thread.
class Probes {
 public:
  Probes(EventLoop& loop, const Generation& generation, int host);

  // Tells `symptoms` the results. A probe that has had no answer counts as failed.
  void Testify(Symptoms& symptoms) const;

 private:
  struct Probe {
    std::string peer;
    bool connected = false;
    Fd socket;
    std::optional<EventLoop::Watch> watch;
  };

  std::list<Probe> probes_;
};

}  // namespace hvd

#endif  // HVD_DAEMON_TREE_PROBES_H_
