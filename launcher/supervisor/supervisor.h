// Runs one host's agent and workers, on the orders that come on standard input.
#ifndef HVD_LAUNCHER_SUPERVISOR_SUPERVISOR_H_
#define HVD_LAUNCHER_SUPERVISOR_SUPERVISOR_H_

#include <string>

#include "absl/strings/string_view.h"
#include "proto/failure.h"
#include "proto/supervisor.pb.h"
#include "rendezvous/generation.h"

namespace hvd::launcher {

// What a supervisor has found out about its host before it starts anything.
struct Site {
  wire::Order::Setup setup;
  Variables environment;    // What all its processes get.
  std::string route;        // The address at which the rendezvous answered.
  std::string own_address;  // On the interface that the user named, if any.
  std::string note;         // For the user.
};

// Returns when its processes have ended, or have had their time to.
void Supervise(const Site& site);

// The event with which a host drops out of the job.
wire::Event FatalEvent(Failure::Kind kind, absl::string_view details);
Failure::Kind FatalKindOf(const wire::Event& event);

// Writes to standard output. False if hvdrun is gone.
bool SendEvent(const wire::Event& event);

}  // namespace hvd::launcher

#endif  // HVD_LAUNCHER_SUPERVISOR_SUPERVISOR_H_
