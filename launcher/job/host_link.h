// hvdrun's end of one host's supervisor.
#ifndef HVD_LAUNCHER_JOB_HOST_LINK_H_
#define HVD_LAUNCHER_JOB_HOST_LINK_H_

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "launcher/options/options.h"
#include "launcher/system/child.h"
#include "platform/event_loop.h"
#include "proto/failure.h"
#include "proto/supervisor.pb.h"

namespace hvd::launcher {

// Destruction abandons the supervisor, which then ends its processes by itself.
class HostLink {
 public:
  using Handler = std::function<void(const wire::Event&)>;

  // Whatever goes wrong, now or later, comes as one `fatal` event.
  HostLink(EventLoop& loop, const Options& options, const std::string& host, bool local,
           Handler on_event);
  ~HostLink();

  void Send(const wire::Order& order);
  // Tells the supervisor to end everything on its host, with this signal of the user's if not 0.
  void Stop(int signal = 0);
  // Notices ends and deadlines.
  void Poll(Clock::time_point now);

  bool local() const { return local_; }
  // The address at which the host reaches the rendezvous, once it is ready.
  const std::optional<std::string>& route() const { return route_; }
  bool stopping() const { return stopping_; }
  bool over() const { return over_; }

 private:
  absl::Status Open(EventLoop& loop, const std::string& host);
  void Transmit();
  void Receive();
  bool ReadGreeting();
  void ReadComplaints();
  void Fail(Failure::Kind kind, const std::string& details);

  const Options& options_;
  const bool local_;
  const Handler on_event_;
  pid_t pid_ = 0;
  Fd socket_;  // The supervisor's standard input and output.
  Fd stderr_;
  std::optional<EventLoop::Watch> socket_watch_;
  std::optional<EventLoop::Watch> stderr_watch_;
  std::string outgoing_;
  size_t sent_ = 0;  // How many bytes of `outgoing_`.
  std::string incoming_;
  std::string complaints_;  // The end of what ssh or the supervisor wrote to standard error.
  std::optional<std::string> route_;
  Clock::time_point deadline_;  // For getting ready, or for stopping.
  bool greeted_ = false;
  bool leaving_ = false;  // The host has been sent SIGTERM.
  bool killed_ = false;
  bool stopping_ = false;
  bool over_ = false;
};

}  // namespace hvd::launcher

#endif  // HVD_LAUNCHER_JOB_HOST_LINK_H_
