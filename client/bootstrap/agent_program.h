// Runs hvd-agent, or $HVD_AGENT.
#ifndef HVD_CLIENT_BOOTSTRAP_AGENT_PROGRAM_H_
#define HVD_CLIENT_BOOTSTRAP_AGENT_PROGRAM_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "platform/fd.h"

namespace hvd {

// Starts a job's agent, which takes ranks from `listener`.
absl::Status StartAgent(const Fd& listener);

// Starts a rendezvous, which lasts until the processes that have connected to `office` have ended.
// `assignments`, each NAME=value, are its environment.
absl::Status StartRendezvous(const Fd& office, const std::vector<std::string>& assignments);

// Runs the program with one argument and returns what it prints.
absl::StatusOr<std::string> AskAgentProgram(const char* argument);

}  // namespace hvd

#endif  // HVD_CLIENT_BOOTSTRAP_AGENT_PROGRAM_H_
