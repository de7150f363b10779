// Each job's agent, and hvdrun, has a local socket that tells the job's user and root how it is.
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

// A job runs on without one, if it can't be had.
class StatusSocket {
 public:
  StatusSocket(EventLoop& loop, std::function<wire::StatusAnswer()> answer);

 private:
  void OnCaller();

  const std::function<wire::StatusAnswer()> answer_;
  Fd listener_;
  std::optional<EventLoop::Watch> watch_;
};

// All of an answer but its host. `generation` may be one that has no number and no hosts.
wire::StatusAnswer DescribeJob(const RendezvousOptions& access, const Generation& generation);

// Those of all users, in this network namespace.
int CountJobs();
// Asks those that this user may ask, and waits a second or two for all together.
std::vector<wire::StatusAnswer> SurveyJobs();

// Where a host leaves its HostStatus in the generation's store.
inline std::string StatusKey(const std::string& host) { return "status/" + host; }

// Valid UTF-8 that can't steer a terminal. Only other text is changed.
std::string Printable(const std::string& text);

}  // namespace hvd

#endif  // HVD_RENDEZVOUS_STATUS_SOCKETS_H_
