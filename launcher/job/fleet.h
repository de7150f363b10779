// The supervisors of a job, and the rendezvous that their agents meet at.
#ifndef HVD_LAUNCHER_JOB_FLEET_H_
#define HVD_LAUNCHER_JOB_FLEET_H_

#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>

#include "launcher/job/host_link.h"
#include "launcher/job/roster.h"
#include "rendezvous/server.h"
#include "rendezvous/status/sockets.h"

namespace hvd::launcher {

class Fleet {
 public:
  // Called on the loop.
  struct Events {
    std::function<void(const std::string& host, const wire::Event&)> on_event;
    std::function<void(const rendezvous::News&)> on_news;
  };

  Fleet(EventLoop& loop, const Options& options, Roster& roster, Events events);

  // Starts the rendezvous: on loopback alone if the job can never leave this machine.
  absl::Status Serve();
  void Edit(const std::function<void(rendezvous::Job&, rendezvous::Actions&)>& edit);

  // Brings the hosts in line with the roster: starts supervisors and workers, and stops
  // supervisors that have nothing left to do.
  void Update(Clock::time_point now);
  // Starts nothing more.
  void StopAll();

  // What `hvdctl status` needs to find the hosts' own.
  wire::StatusAnswer Describe(const Generation& generation) const;

  // Hosts whose old supervisor has yet to end.
  std::set<std::string> Stopping() const;
  bool empty() const { return links_.empty(); }

 private:
  bool IsLocal(const std::string& host);
  void Connect(const std::string& host);
  void StartWorkers();

  EventLoop& loop_;
  const Options& options_;
  Roster& roster_;
  const Events events_;
  const std::string job_;
  const std::string token_;
  const std::optional<std::string> input_;
  std::map<std::string, bool> local_;
  bool one_machine_ = true;
  std::vector<std::string> addresses_;  // Of the rendezvous.
  std::string local_route_;             // The one that this machine's agents use.
  bool stopped_ = false;
  std::unique_ptr<RendezvousServer> server_;
  std::map<std::string, std::unique_ptr<HostLink>> links_;
};

}  // namespace hvd::launcher

#endif  // HVD_LAUNCHER_JOB_FLEET_H_
