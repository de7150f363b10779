#ifndef HVD_DAEMON_NODE_USER_PROCESS_H_
#define HVD_DAEMON_NODE_USER_PROCESS_H_

#include "absl/status/status.h"
#include "platform/fd.h"
#include "proto/node_records.h"

namespace hvd {

// Starts a job's agent with the user and groups of `caller`'s other end, and with none of this
// process's capabilities, descriptors or variables. Nobody waits for it: SIGCHLD must be ignored.
absl::Status StartAgentFor(const Fd& caller, const AgentRequest& request, const Fd& listener,
                           const Fd& log);

}  // namespace hvd

#endif  // HVD_DAEMON_NODE_USER_PROCESS_H_
