// Decides what each exit, failure and change of hosts means for a job. Pure: events and time in,
// actions out. hvdrun drives it with supervisors (launch.cc), and Ray with actors (steer.cc).
#ifndef HVD_LAUNCHER_JOB_POLICY_H_
#define HVD_LAUNCHER_JOB_POLICY_H_

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "launcher/job/incident.h"
#include "launcher/job/policy_messages.h"
#include "launcher/job/restarts.h"

namespace hvd::launcher {

inline constexpr int kJobFailed = 1;  // The exit code.

struct PolicyOptions {
  // Where the job's slots come from.
  enum class Source : uint8_t {
    kList,       // `hosts`.
    kDiscovery,  // Discovered events.
    kOffers,     // Offered events. A scheduler picks the hosts, so the policy blacklists none.
  };

  Source source = Source::kList;
  HostList hosts;
  bool elastic = false;
  int size = 1;  // The slots needed to start.
  int min_size = 1;
  int max_size = 1;
  std::optional<int> reset_limit;
  // Above 0, a job that is not elastic becomes so, at its fixed size, if its program is.
  int max_restarts = 0;
  int spares = 0;  // For each host.
  Clock::duration elastic_timeout = std::chrono::seconds(600);
  // Without it, a failed host never returns, and a scheduler is asked for a new slot at once.
  std::optional<Backoff> backoff;
  double time_scale = 1;  // Multiplies the graces and the back-off.
  unsigned seed = 0;
};

// The rules for the rendezvous of that job. `environment` has the settings for silence and stalls.
rendezvous::Policy RendezvousPolicy(const PolicyOptions& options, const Variables& environment);

class JobPolicy {
 public:
  JobPolicy(PolicyOptions options, Clock::time_point now);

  void Handle(Event event, Clock::time_point now);
  // Makes the decisions that are due, and has `perform` carry them out in order, until there are no
  // more. `perform` may call Handle(). Call it after events, and a few times a second.
  void Advance(Clock::time_point now, const std::function<void(const Action&)>& perform);

  // Set once the job is over and all its hosts are closed.
  std::optional<int> exit_code() const;
  // How often the whole job may start again, if it has failed.
  int restarts_left() const { return restarts_.left(); }
  bool program_is_elastic() const { return program_is_elastic_; }
  // Whether a change of the hosts could still matter.
  bool takes_hosts() const { return phase_ <= Phase::kRunning; }
  const Incident& incident() const { return incident_; }
  const std::map<int64_t, Worker>& workers() const { return roster_.workers(); }

 private:
  // A job only moves down this list.
  enum class Phase : uint8_t {
    kGathering,  // There are not yet enough slots.
    kRunning,
    kFinishing,  // A worker has succeeded, so there will be no further generation.
    kFailing,    // Survivors have until `deadline_`.
    kStopping,
  };
  enum class HostState : uint8_t { kOpening, kReady, kClosing };
  // An agent has seen a worker's process end. Its supervisor has until `due` to say how.
  struct Loss {
    Clock::time_point due;
    Failure cause;
  };

  void On(event::Discovered& discovered);
  void On(const event::Offered& offered);
  void On(const event::HostReady& ready);
  void On(const event::HostPreempted& preempted);
  void On(const event::HostLost& lost);
  void On(const event::AgentLost& lost);
  void On(const event::HostClosed& closed);
  void On(event::Exited& exited);
  void On(const event::Withdrew& withdrew);
  void On(const event::HoldsState& holds);
  void On(const event::StandsBy& stands_by);
  void On(const event::Raised& raised);
  void On(const event::Slow& slow);
  void On(const event::Signalled& signalled);
  void On(const event::OutputClosed& closed);
  void On(const event::DriverFailed& failed);
  void On(const rendezvous::News& news);
  void OnGeneration(const Generation& generation);
  void OnLoss(const rendezvous::WorkerLost& lost);
  void OnOverdue(const rendezvous::Overdue& overdue);

  void Decide();
  void Gather();
  // With `awaits_spares`, the next generation does not form without those that are ready.
  void Refit(bool awaits_spares = false);
  void KeepSpares();
  void AskForSlots();
  void SettleLosses(Clock::time_point due_by);
  void UpdateHosts();
  void StartWorkers();
  void CheckViable();
  void CheckOver();

  // These are in policy_recovery.cc, with the events for workers' notes.
  void LoseWorker(int64_t id, const Failure& cause, bool has_exited = false);
  void LoseOfferedWorker(int64_t id, const Failure& cause);
  void LoseSpare(Worker& spare, const Failure& how);
  void LoseHost(const std::string& host, const Failure& cause);
  // Whether only the lost worker's host has other workers with the job's state.
  bool HasLastHolders(int64_t lost) const;
  bool FailIfBug(const Worker& worker, bool even_on_one_host);

  void Finish(const Failure& first_exit);
  void Fail(const Failure& cause);
  void BeginFailing();
  void Stop(int exit_code);

  bool may_recover() const { return elastic_ && phase_ == Phase::kRunning; }
  // Whether a worker has returned its result to a driver such as Ray's. No later loss of a worker
  // takes that result from the caller.
  bool has_result() const {
    return options_.source == PolicyOptions::Source::kOffers && phase_ == Phase::kFinishing;
  }
  Suspect AsSuspect(int64_t id) const;
  // Gives suspects that are known only as workers their ranks and hosts.
  Failure Named(Failure failure) const;
  void Say(std::string message) { actions_.emplace_back(action::Say{std::move(message)}); }
  void Trace(std::string message) { actions_.emplace_back(action::Say{std::move(message), true}); }
  void Edit(action::Edit edit) { actions_.emplace_back(std::move(edit)); }

  const PolicyOptions options_;
  Clock::time_point now_;
  std::vector<Action> actions_;

  bool elastic_ = options_.elastic;
  int min_size_ = options_.min_size;
  bool program_is_elastic_ = false;  // A worker has said that it holds the state.
  Restarts restarts_{options_.max_restarts};
  std::map<std::string, std::string> host_of_exception_;  // Where each was first raised.
  std::map<std::string, int> spares_failed_;              // In a row, by host.

  Phase phase_ = Phase::kGathering;
  Clock::time_point deadline_;  // For gathering, or for failing.
  int exit_code_ = 0;
  bool cut_short_ = false;  // Workers were still running at the stop, which may fail them.

  HostList listed_hosts_;
  std::optional<absl::Status> discovery_status_;  // Of the script's latest run.
  std::optional<int> wanted_;  // The latest Want, which is repeated after each worker that ends.
  Clock::time_point no_offers_until_;
  bool short_of_workers_ = false;

  Roster roster_;
  std::map<std::string, HostState> hosts_;  // Those that are open.
  int64_t generation_ = 0;
  bool unrecovered_ = false;  // A rank has failed since the last generation formed.
  std::map<int64_t, Loss> losses_;
  Incident incident_;
};

}  // namespace hvd::launcher

#endif  // HVD_LAUNCHER_JOB_POLICY_H_
