// Runs hvd-agent, or $HVD_AGENT.
#ifndef HVD_CLIENT_BOOTSTRAP_AGENT_PROGRAM_H_
#define HVD_CLIENT_BOOTSTRAP_AGENT_PROGRAM_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "platform/fd.h"

namespace hvd {

// A job's agent, which takes ranks from `listener`.
absl::Status StartAgent(const Fd& listener);

// A rendezvous that lasts as long as this process, and then as long as it is in use.
// `assignments`, like NAME=value, describe it.
absl::Status StartRendezvous(const std::vector<std::string>& assignments);

// Runs it with one argument and returns what it prints.
absl::StatusOr<std::string> AskAgentProgram(const char* argument);

}  // namespace hvd

#endif  // HVD_CLIENT_BOOTSTRAP_AGENT_PROGRAM_H_
