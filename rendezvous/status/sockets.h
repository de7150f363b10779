// Each job's agent, and hvdrun, has a local socket that gives its status to the job's user and
// root.
#ifndef HVD_RENDEZVOUS_STATUS_SOCKETS_H_
#define HVD_RENDEZVOUS_STATUS_SOCKETS_H_

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "platform/event_loop.h"
#include "proto/status.pb.h"
#include "rendezvous/client.h"

namespace hvd {

// If the socket can't be opened, the job runs without one.
class StatusSocket {
 public:
  StatusSocket(EventLoop& loop, std::function<wire::StatusAnswer()> answer);

 private:
  void OnCaller();

  const std::function<wire::StatusAnswer()> answer_;
  Fd listener_;
  std::optional<EventLoop::Watch> watch_;
};

// A StatusAnswer that lacks only the answering host's own status. `generation` may be one that has
// no number and no hosts.
wire::StatusAnswer DescribeJob(const RendezvousOptions& access, const Generation& generation);

// Those of all users, in this network namespace.
int CountJobs();
// Queries every status socket that this user may use, and waits a second or two for all together.
std::vector<wire::StatusAnswer> SurveyJobs();

// Where a host leaves its HostStatus in the generation's store.
inline std::string StatusKey(const std::string& host) { return "status/" + host; }

// Valid UTF-8 that can't steer a terminal. Text that is already so stays unchanged.
std::string Printable(const std::string& text);

}  // namespace hvd

#endif  // HVD_RENDEZVOUS_STATUS_SOCKETS_H_
