// The modes of hvd-agent in which it is not a job's agent. See docs/services.md.
#ifndef HVD_DAEMON_NODE_SERVICES_H_
#define HVD_DAEMON_NODE_SERVICES_H_

#include <optional>
#include <string>

#include "absl/status/status.h"

namespace hvd {

// Runs the service that `mode` names, if any, and returns its exit code. Call it before any thread
// starts.
std::optional<int> RunService(const std::string& mode);

// `node`: the standing agent of a host.
absl::Status ServeNode();
// `rendezvous`: the standing rendezvous of a cluster.
absl::Status ServeCluster();
// `--serve-job`: the rendezvous of one job that a Python driver runs.
absl::Status ServeDriver();
// `--serve-ranks`: the rendezvous of one job under another launcher. It lasts until the ranks that
// have called on it have ended, and no agent uses it any more.
absl::Status ServeRanks();
// `--job-credentials`: prints the JobCredentials() of $HVD_JOB_TOKEN, for a Python driver.
absl::Status PrintJobCredentials();

}  // namespace hvd

#endif  // HVD_DAEMON_NODE_SERVICES_H_
