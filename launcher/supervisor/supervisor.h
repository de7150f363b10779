// Runs one host's agent and workers, on the orders that come on standard input.
#ifndef HVD_LAUNCHER_SUPERVISOR_SUPERVISOR_H_
#define HVD_LAUNCHER_SUPERVISOR_SUPERVISOR_H_

#include <string>

#include "proto/supervisor.pb.h"
#include "rendezvous/generation.h"

namespace hvd::launcher {

struct Site {
  wire::Order::Setup setup;
  Variables environment;    // What all its processes get.
  std::string route;        // The address at which the rendezvous answered.
  std::string own_address;  // On the interface that the user named, if any.
};

// Returns when its processes have ended, or have had their time to.
void Supervise(const Site& site);

// To standard output. False if hvdrun is gone.
bool SendEvent(const wire::Event& event);

}  // namespace hvd::launcher

#endif  // HVD_LAUNCHER_SUPERVISOR_SUPERVISOR_H_
