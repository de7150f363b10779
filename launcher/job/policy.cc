#include "launcher/job/policy.h"

#include <algorithm>
#include <csignal>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "launcher/system/environment.h"

namespace hvd::launcher {
namespace {

using Kind = Failure::Kind;
using Role = Worker::Role;
using Source = PolicyOptions::Source;

// After a failure, survivors get this long to handle their errors before they are stopped.
constexpr auto kSurvivorGrace = std::chrono::seconds(5);
// Ranks that have not met get no such error, but may be about to print the same one as the first.
constexpr auto kStartupGrace = std::chrono::seconds(1);
// From an agent's word that a process has ended until its supervisor should have reported the exit.
constexpr auto kExitGrace = std::chrono::seconds(5);

PolicyOptions WithScaledBackoff(PolicyOptions options) {
  if (auto& it = options.backoff) {
    it = {Scaled(it->shortest, options.time_scale), Scaled(it->longest, options.time_scale)};
  }
  return options;
}

}  // namespace

rendezvous::Policy RendezvousPolicy(const PolicyOptions& options, const Variables& environment) {
  rendezvous::Policy policy{.elastic = options.elastic,
                            .min_size = options.min_size,
                            .reset_limit = options.reset_limit,
                            .patience = options.elastic_timeout};
  policy.report_grace = Scaled(policy.report_grace, options.time_scale);
  policy.RemindLikeStallWarnings(environment);
  policy.AllowSilence(Lookup(environment, "HVD_SILENCE_TIMEOUT_SECONDS"));
  return policy;
}

JobPolicy::JobPolicy(PolicyOptions options, Clock::time_point now)
    : options_(WithScaledBackoff(std::move(options))),
      now_(now),
      deadline_(now + options_.elastic_timeout),
      listed_hosts_(options_.hosts),
      roster_(options_.max_size, options_.backoff, options_.seed) {}

void JobPolicy::Handle(Event event, Clock::time_point now) {
  now_ = std::max(now_, now);
  std::visit([this](auto& it) { this->On(it); }, event);
}

void JobPolicy::Advance(Clock::time_point now, const std::function<void(const Action&)>& perform) {
  now_ = std::max(now_, now);
  for (Decide(); !actions_.empty(); Decide()) {
    for (const Action& action : std::exchange(actions_, {})) perform(action);
  }
}

std::optional<int> JobPolicy::exit_code() const {
  const bool over = phase_ == Phase::kStopping && hosts_.empty();
  return over ? std::optional(exit_code_) : std::nullopt;
}

// Events. -----------------------------------------------------------------------------------------

void JobPolicy::On(event::Discovered& discovered) {
  if (phase_ > Phase::kRunning) return;
  absl::StatusOr<HostList>& found = discovered.hosts;
  // A pipeline whose first command fails prints nothing and succeeds. To obey would end the job.
  if (phase_ == Phase::kRunning && found.ok() && found->empty()) {
    found = absl::UnavailableError("the discovery script lists no hosts");
  }
  if (found.ok()) {
    listed_hosts_ = *found;
  } else if (!discovery_status_) {
    Fail(NotViable(std::string(found.status().message())));
  } else if (found.status() != *discovery_status_) {
    Say(absl::StrCat(found.status().message(), "; keeping the present hosts"));
  }
  if (!discovery_status_ && found.ok() && CountSlots(listed_hosts_) < options_.size) {
    Say(absl::StrCat("waiting for ", options_.size, " slots"));
  }
  discovery_status_ = found.status();
}

void JobPolicy::On(const event::Offered& offered) {
  const WorkerIds added = roster_.Add(offered.slots);
  if (phase_ == Phase::kRunning) Edit(action::Add{added});
  if (phase_ <= Phase::kRunning) return;
  for (const int64_t id : added) roster_.workers()[id].role = Role::kDismissed;
  actions_.emplace_back(action::StopWorkers{added});
}

void JobPolicy::On(const event::HostReady& ready) {
  const auto found = hosts_.find(ready.host);
  if (found == hosts_.end() || found->second != HostState::kOpening) return;
  found->second = HostState::kReady;
  Trace("host " + ready.host + " is ready");
}

void JobPolicy::On(const event::HostPreempted& preempted) {
  if (phase_ == Phase::kStopping) return;
  if (!elastic_) {
    const Failure cause{Kind::kSupervisorFailed, {{preempted.host}}, "it got SIGTERM"};
    incident_.AddCause(cause);
    return LoseHost(preempted.host, cause);
  }
  const Failure cause{Kind::kHostPreempted, {{preempted.host}}};
  Say(Describe(cause) + ", and leaves at the next commit");
  incident_.AddCause(cause);
  roster_.Leave(preempted.host);
}

void JobPolicy::On(const event::HostLost& lost) {
  const std::string& host = lost.cause.suspects.front().host;
  const auto found = hosts_.find(host);
  // A host that was being closed anyway is no loss.
  if (found == hosts_.end()) return;
  if (std::exchange(found->second, HostState::kClosing) == HostState::kClosing) return;
  if (phase_ == Phase::kStopping) return;
  incident_.AddCause(lost.cause);
  LoseHost(host, lost.cause);
}

void JobPolicy::On(const event::AgentLost& lost) {
  if (phase_ == Phase::kStopping) return;
  const std::string& host = lost.cause.suspects.front().host;
  incident_.AddCause(lost.cause);
  if (elastic_) return LoseHost(host, lost.cause);
  // The workers are not dismissed, so that they can still handle their errors.
  Edit(action::End{roster_.On(host), lost.cause, /*failed=*/true});
  BeginFailing();
}

void JobPolicy::On(const event::HostClosed& closed) {
  hosts_.erase(closed.host);
  for (const int64_t id : roster_.On(closed.host)) {
    Worker& worker = roster_.workers()[id];
    // A slot that was offered meanwhile keeps its worker, for which the host is opened again.
    if (worker.started || worker.role == Role::kSpare) worker.exited = true;
  }
}

void JobPolicy::On(event::Exited& exited) {
  const int64_t id = exited.worker;
  Worker& worker = roster_.workers().at(id);
  wanted_.reset();
  if (worker.exited) return;
  const Failure how{
      .kind = Kind::kRankEnded, .suspects = {AsSuspect(id)}, .wait_status = exited.wait_status};
  Incident::Exit exit{how, std::move(exited.last_lines), worker.member};
  const bool failed = exited.wait_status != 0;
  Trace(Describe(how));
  if (phase_ == Phase::kStopping || worker.role == Role::kDismissed) {
    if (worker.active()) incident_.AddStopped(std::move(exit));
  } else if (worker.role == Role::kSpare) {
    LoseSpare(worker, how);
  } else if (worker.role == Role::kRetiring) {
    Edit(action::End{{id}, how, failed});
  } else if (!failed) {
    incident_.AddCleanExit(std::move(exit));
    if (phase_ == Phase::kRunning) Finish(how);
    Edit(action::End{{id}, how, failed});
  } else if (has_result()) {
    Edit(action::End{{id}, how, failed});
  } else if (may_recover()) {
    incident_.AddExit(std::move(exit));
    unrecovered_ |= worker.member;
    LoseWorker(id, how, /*has_exited=*/true);
  } else {
    incident_.AddExit(std::move(exit));
    Edit(action::End{{id}, how, failed});
    BeginFailing();
  }
  worker.exited = true;
}

void JobPolicy::On(const event::Withdrew& withdrew) {
  Worker& worker = roster_.workers().at(withdrew.worker);
  wanted_.reset();
  if (std::exchange(worker.exited, true) || worker.role == Role::kDismissed) return;
  const Failure how{
      .kind = Kind::kRankEnded, .suspects = {AsSuspect(withdrew.worker)}, .wait_status = 0};
  if (phase_ == Phase::kRunning) incident_.AddCause(how);
  worker.role = Role::kDismissed;
  Edit(action::End{{withdrew.worker}, how, /*failed=*/true});
}

void JobPolicy::On(const event::Signalled& signalled) {
  if (phase_ == Phase::kStopping) return;
  restarts_.Forfeit();
  Say(absl::StrCat("stopping the job on SIG", sigabbrev_np(signalled.number)));
  Stop(phase_ == Phase::kFailing ? kJobFailed : 128 + signalled.number);
}

void JobPolicy::On(const event::OutputClosed& /*closed*/) { Stop(128 + SIGPIPE); }

void JobPolicy::On(const event::DriverFailed& failed) {
  restarts_.Forfeit();
  Fail(NotViable(failed.why));
}

void JobPolicy::On(const rendezvous::News& news) {
  std::visit(
      rendezvous::Cases{[&](const rendezvous::Formed& it) { OnGeneration(*it.generation); },
                        [&](const rendezvous::Failed& it) {
                          // A shutdown that was cut short also comes as a departure, in
                          // HostDetails.
                          if (cut_short_ || it.cause.kind == Kind::kRankLeft) return;
                          incident_.AddFailure(Named(it.cause));
                        },
                        [&](const rendezvous::HostDetails& it) {
                          if (it.generation < generation_) return;
                          incident_.AddDetails(it.host, it.details);
                          if (it.departure) incident_.AddDeparture(*it.departure);
                        },
                        [&](const rendezvous::Returned& it) { incident_.AddReturn(it.worker); },
                        [&](const rendezvous::WorkerTold& it) { incident_.AddTold(it.worker); },
                        [&](const rendezvous::Overdue& it) { OnOverdue(it); },
                        [&](const rendezvous::WorkerLost& it) { OnLoss(it); },
                        [&](const rendezvous::Reinstated& it) {
                          Role& role = roster_.workers().at(it.worker).role;
                          if (role == Role::kRetiring) role = Role::kActive;
                        },
                        [&](const rendezvous::RanksNeeded& it) { min_size_ = it.count; },
                        [&](const rendezvous::Abandoned& it) {
                          if (phase_ == Phase::kRunning) Fail(it.cause);
                        }},
      news);
}

void JobPolicy::OnGeneration(const Generation& generation) {
  // The job goes on without the workers that are lost, and may be done before their exits are due.
  if (elastic_) SettleLosses(Clock::time_point::max());
  roster_.Assign(generation);
  generation_ = generation.number;
  if (generation_ == 1 || phase_ != Phase::kRunning) return;
  incident_ = {};
  unrecovered_ = false;
  restarts_.EndIncident();
  if (!elastic_) return;
  size_t size = 0;
  for (const Host& host : generation.hosts) size += host.ranks.size();
  Say(absl::StrCat("the job goes on with ", size, size == 1 ? " rank" : " ranks"));
}

void JobPolicy::OnLoss(const rendezvous::WorkerLost& lost) {
  if (!roster_.workers().contains(lost.worker)) return;
  // A worker that the rendezvous has given up may exit too, but only as a consequence.
  const bool exit_is_better = lost.cause.IsEndOfProcess();
  const Clock::duration grace = Scaled(kExitGrace, exit_is_better ? options_.time_scale : 0);
  losses_.try_emplace(lost.worker, Loss{now_ + grace, Named(lost.cause)});
  if (!exit_is_better) SettleLosses(now_);
}

void JobPolicy::OnOverdue(const rendezvous::Overdue& overdue) {
  if (phase_ > Phase::kFinishing) return;
  const size_t more = overdue.workers.size() - 1;
  Say(absl::StrCat("warning: the others have waited ", overdue.waited / std::chrono::seconds(1),
                   " s in init() for ", Describe(AsSuspect(overdue.workers[0])),
                   more > 0 ? absl::StrCat(" and ", more, " more") : ""));
}

// Decisions that follow from the state and the time. ----------------------------------------------

void JobPolicy::Decide() {
  if (phase_ == Phase::kGathering) Gather();
  // No host may be opened before the driver has said whether it could start the rendezvous.
  const auto is_serve = [](const Action& it) { return std::holds_alternative<action::Serve>(it); };
  if (std::ranges::any_of(actions_, is_serve)) return;
  SettleLosses(now_);
  if (options_.source == Source::kOffers) {
    AskForSlots();
  } else if (may_recover()) {
    Refit();
    KeepSpares();
  }
  if (may_recover()) CheckViable();
  CheckOver();
  UpdateHosts();
  if (phase_ < Phase::kFailing) StartWorkers();
}

void JobPolicy::Gather() {
  const bool offered = options_.source == Source::kOffers;
  const int64_t slots = offered ? roster_.CountActive() : CountSlots(listed_hosts_);
  if (slots < options_.size) {
    if (now_ < deadline_) return;
    return Fail(NotViable(absl::StrCat("only ", slots, " of the ", options_.size,
                                       " slots needed were found within the elastic timeout")));
  }
  if (!offered) roster_.Fit(listed_hosts_, {}, now_);
  WorkerIds first;
  for (const auto& [id, worker] : roster_.workers()) first.push_back(id);
  actions_.emplace_back(action::Serve{});
  Edit(action::Add{first});
  phase_ = Phase::kRunning;
}

void JobPolicy::Refit(bool awaits_spares) {
  std::set<std::string> closing;
  for (const auto& [host, state] : hosts_) {
    if (state == HostState::kClosing) closing.insert(host);
  }
  // A host that has just been blacklisted is about to close.
  for (const auto& [id, worker] : roster_.workers()) {
    if (worker.role == Role::kDismissed && !worker.exited) closing.insert(worker.slot.host);
  }
  const Roster::Change change = roster_.Fit(listed_hosts_, closing, now_, min_size_);
  for (const int64_t id : change.seated) {
    Trace("a spare becomes " + Describe(AsSuspect(id)));
    Edit(action::Add{{id}, awaits_spares && roster_.workers()[id].stands_by});
    actions_.emplace_back(action::SeatSpares{{id}});
  }
  for (const WorkerIds& batch : change.added) {
    Trace(absl::StrCat("adding ", batch.size(), " workers on host ", AsSuspect(batch[0]).host));
    Edit(action::Add{batch});
  }
  for (const int64_t id : change.retired) Trace("retiring " + Describe(AsSuspect(id)));
  if (!change.retired.empty()) Edit(action::Retire{change.retired});
  for (const int64_t id : change.wanted_back) Edit(action::Reinstate{id});
}

void JobPolicy::AskForSlots() {
  const bool open = phase_ <= Phase::kRunning && now_ >= no_offers_until_;
  const int wanted = open ? std::max(options_.max_size - roster_.CountActive(), 0) : 0;
  if (std::exchange(wanted_, wanted) != wanted) actions_.emplace_back(action::Want{wanted});
}

void JobPolicy::SettleLosses(Clock::time_point due_by) {
  for (const auto& [id, loss] : losses_) {
    const Worker& worker = roster_.workers().at(id);
    if (due_by < loss.due || worker.exited || worker.role == Role::kDismissed) continue;
    if (phase_ == Phase::kStopping) continue;
    incident_.AddCause(loss.cause);
    LoseWorker(id, loss.cause);
  }
  std::erase_if(losses_, [&](const auto& entry) { return due_by >= entry.second.due; });
}

// Opens the hosts that have workers to start, and closes those that have nothing left to do.
void JobPolicy::UpdateHosts() {
  std::set<std::string> needed;
  for (auto& [id, worker] : roster_.workers()) {
    if (worker.role == Role::kSpare) continue;
    const bool too_late = worker.role != Role::kActive || phase_ >= Phase::kFailing;
    if (!worker.started && too_late) worker.exited = true;
    if (worker.exited || worker.role == Role::kDismissed || phase_ == Phase::kStopping) continue;
    needed.insert(worker.slot.host);
    if (phase_ == Phase::kGathering || worker.started) continue;
    if (hosts_.try_emplace(worker.slot.host, HostState::kOpening).second) {
      actions_.emplace_back(action::OpenHost{worker.slot.host});
    }
  }
  for (auto& [host, state] : hosts_) {
    if (state == HostState::kClosing || needed.contains(host)) continue;
    state = HostState::kClosing;
    actions_.emplace_back(action::CloseHost{host});
  }
}

void JobPolicy::StartWorkers() {
  // A static job starts nothing unless it can start everything.
  const auto is_opening = [](const auto& entry) { return entry.second == HostState::kOpening; };
  if (!elastic_ && std::ranges::any_of(hosts_, is_opening)) return;
  WorkerIds ids;
  for (auto& [id, worker] : roster_.workers()) {
    if (worker.started || worker.exited) continue;
    const auto host = hosts_.find(worker.slot.host);
    if (host == hosts_.end() || host->second != HostState::kReady) continue;
    worker.started = true;
    ids.push_back(id);
  }
  if (!ids.empty()) actions_.emplace_back(action::StartWorkers{std::move(ids)});
}

// Fails at once where waiting for the elastic timeout could not help.
void JobPolicy::CheckViable() {
  const int active = roster_.CountActive();
  const bool was_short = std::exchange(short_of_workers_, active < min_size_);
  if (!short_of_workers_) return;
  // A worker that had to be killed is replaced once it has ended.
  const bool awaits_exit = std::ranges::any_of(roster_.workers(), [&](const auto& entry) {
    const Worker& it = entry.second;
    return it.role == Role::kDismissed && !it.exited && !roster_.IsBarred(it.slot.host, now_);
  });
  const bool more_may_come =
      options_.source != Source::kList || ((options_.backoff || awaits_exit) && active > 0);
  const bool all_failed = std::ranges::all_of(roster_.workers(), [](const auto& entry) {
    return entry.second.role == Role::kDismissed || entry.second.role == Role::kSpare;
  });
  const std::string shortage = absl::StrCat(
      active, active == 1 ? " worker is" : " workers are", " left, of the ", min_size_,
      min_size_ > options_.min_size ? " that the job's process sets name" : " that the job needs");
  if (all_failed || !more_may_come) return Fail(NotViable(shortage));
  if (was_short) return;
  Say(absl::StrCat(shortage, "; waiting up to ", options_.elastic_timeout / std::chrono::seconds(1),
                   " s for more"));
}

void JobPolicy::CheckOver() {
  if (phase_ != Phase::kFinishing && phase_ != Phase::kFailing) return;
  // Only members are told of a failure, so a restart has no reason to wait for the others.
  const bool hurries = phase_ == Phase::kFailing && restarts_left() > 0;
  const bool awaited = std::ranges::any_of(roster_.workers(), [&](const auto& entry) {
    const Worker& it = entry.second;
    return it.runs() && (it.member || (it.active() && !hurries));
  });
  if (phase_ == Phase::kFinishing && !awaited) Stop(unrecovered_ && !has_result() ? kJobFailed : 0);
  if (phase_ == Phase::kFailing && (!awaited || now_ >= deadline_)) Stop(kJobFailed);
}

// Transitions. ------------------------------------------------------------------------------------

void JobPolicy::Finish(const Failure& first_exit) {
  phase_ = Phase::kFinishing;
  if (!elastic_) return;
  WorkerIds latecomers;
  for (auto& [id, worker] : roster_.workers()) {
    if (!worker.active() || worker.member || generation_ == 0) continue;
    worker.role = Role::kRetiring;
    latecomers.push_back(id);
  }
  Edit(action::Retire{latecomers});
  Edit(action::Abandon{NotViable("the job is over: " + Describe(first_exit)),
                       /*retires=*/has_result()});
}

void JobPolicy::Fail(const Failure& cause) {
  incident_.AddCause(cause);
  Edit(action::Abandon{cause});
  BeginFailing();
}

void JobPolicy::BeginFailing() {
  if (phase_ >= Phase::kFailing) return;
  phase_ = Phase::kFailing;
  deadline_ = now_ + Scaled(generation_ > 0 ? kSurvivorGrace : kStartupGrace, options_.time_scale);
}

void JobPolicy::Stop(int exit_code) {
  if (std::exchange(phase_, Phase::kStopping) == Phase::kStopping) return;
  exit_code_ = exit_code;
  cut_short_ =
      std::ranges::any_of(roster_.workers(), [](const auto& it) { return it.second.runs(); });
}

Suspect JobPolicy::AsSuspect(int64_t id) const {
  const Worker& worker = roster_.workers().at(id);
  return {worker.slot.host, worker.rank, id};
}

Failure JobPolicy::Named(Failure failure) const {
  for (Suspect& suspect : failure.suspects) {
    if (roster_.workers().contains(suspect.worker)) suspect = AsSuspect(suspect.worker);
  }
  return failure;
}

}  // namespace hvd::launcher
