// The supervisors of a job, and the rendezvous that their agents meet at.
#ifndef HVD_LAUNCHER_JOB_FLEET_H_
#define HVD_LAUNCHER_JOB_FLEET_H_

#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>

#include "launcher/job/host_link.h"
#include "launcher/job/policy_messages.h"
#include "launcher/job/torchrun.h"
#include "rendezvous/server.h"
#include "rendezvous/status/sockets.h"

namespace hvd::launcher {

// One start of the whole job.
struct Attempt {
  int number = 0;
  int restarts_left = 0;
};

class Fleet {
 public:
  using Workers = std::map<int64_t, Worker>;
  // Called on the loop's thread.
  struct Handlers {
    std::function<void(Event)> on_event;
    std::function<void(const wire::Event::Output&)> on_output;
    std::function<void(const wire::Event::Request&)> on_request;
    std::function<void(const wire::Note&)> on_note;
  };

  Fleet(EventLoop& loop, const Options& options, const Attempt& attempt, Handlers handlers);

  // Starts the rendezvous: on loopback alone if the job can never leave this machine.
  absl::Status Serve(const Workers& workers, const rendezvous::Policy& policy);
  void Edit(const action::Edit& edit);

  // Starts the host's supervisor.
  void Open(const std::string& host);
  // `ids` are on hosts that are ready. `common` has what their orders share.
  void Start(const WorkerIds& ids, const Workers& workers, const wire::Order::Start& common);
  // Like Start(), for spares that are running.
  void Seat(const WorkerIds& ids, const Workers& workers);
  void Kill(const WorkerIds& ids, const Workers& workers);
  void Close(const std::string& host);
  // Closes all hosts, whose ranks get this signal.
  void Interrupt(int signal);
  // These reach only hosts that are ready.
  void Send(const std::string& host, const wire::Order& order);
  void Broadcast(const wire::Order& order);
  // Notices the hosts that have become ready, have run out of time or have closed.
  void Poll(Clock::time_point now);

  // What `hvdctl status` needs in order to ask each host for its status.
  wire::StatusAnswer Describe(const Generation& generation) const;

 private:
  bool IsLocal(const std::string& host);
  void OnSupervisorEvent(const std::string& host, const wire::Event& event);
  void AnnounceReadyHosts();
  // The variables of a worker that has a slot. Call NumberHosts() first.
  Variables VariablesOf(const Worker& worker);
  void NumberHosts(const Workers& workers);
  void CloseStoreHostIfLast();

  EventLoop& loop_;
  const Options& options_;
  const Handlers handlers_;
  const std::string job_;
  const std::string token_;
  const std::optional<std::string> input_;
  std::map<std::string, bool> local_;
  bool one_machine_ = true;
  std::vector<std::string> addresses_;  // Of the rendezvous.
  std::string local_route_;             // The address that this machine's agents use.
  std::set<std::string> unannounced_;   // Hosts that are open, and not yet reported as ready.
  std::string first_host_;              // Of a static job's rank 0.
  TorchrunJob torchrun_;
  std::map<std::string, int> host_numbers_;
  const bool replaces_ranks_;
  bool became_elastic_ = false;
  int running_on_first_host_ = 0;
  bool first_host_is_done_ = false;  // It stays open only for the store.
  std::unique_ptr<RendezvousServer> server_;
  std::map<std::string, std::unique_ptr<HostLink>> links_;
};

}  // namespace hvd::launcher

#endif  // HVD_LAUNCHER_JOB_FLEET_H_
