#include "rendezvous/membership.h"

#include <algorithm>
#include <set>
#include <tuple>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "proto/encryption.h"
#include "rendezvous/name_keys.h"

namespace hvd::rendezvous {
namespace {

double Seconds(Clock::duration duration) { return std::chrono::duration<double>(duration).count(); }

// Nothing unless the text is a number above 0.
std::optional<Clock::duration> ParseSeconds(const std::string& text) {
  double seconds = 0;
  if (!absl::SimpleAtod(text, &seconds) || !(seconds > 0)) return std::nullopt;
  return std::chrono::milliseconds(static_cast<int64_t>(std::min(seconds, 1e9) * 1000));
}

std::optional<Clock::duration> StallTime(Variables settings, const char* name,
                                         std::optional<Clock::duration> fallback = std::nullopt) {
  const std::string& text = settings["HOROVOD_STALL_CHECK_DISABLE"];
  int64_t number = 0;
  bool word = false;
  if (absl::SimpleAtoi(text, &number) ? number > 0 : absl::SimpleAtob(text, &word) && word) {
    return std::nullopt;
  }
  const std::optional<Clock::duration> time = ParseSeconds(settings[name]);
  return time ? time : fallback;
}

// 0 unless the variable is a number.
int NumberIn(const Variables& settings, const char* name) {
  const auto found = settings.find(name);
  int number = 0;
  return found != settings.end() && absl::SimpleAtoi(found->second, &number) ? number : 0;
}

using Kind = Failure::Kind;

std::string DescribeArrival(const Arrive& arrive, const Host& host) {
  return absl::StrCat("rank ", arrive.worker, " on host ", host.name);
}

absl::Status Retired() { return absl::NotFoundError("this worker has been retired from the job"); }

}  // namespace

void Policy::AllowSilence(const std::string& seconds) {
  silence = std::max(silence, ParseSeconds(seconds).value_or(silence));
}

void Policy::RemindLikeStallWarnings(const Variables& environment) {
  using std::chrono::seconds;
  reminder = StallTime(environment, "HOROVOD_STALL_CHECK_TIME_SECONDS", seconds(60));
  if (reminder) reminder = std::max(std::chrono::floor<seconds>(*reminder), seconds(1));
}

void Membership::Connect(AgentId agent, Host host, Clock::time_point now, uint32_t protocol) {
  agents_[agent] = {.host = std::move(host), .heard = now, .protocol = protocol};
}

void Membership::Handle(AgentId agent, const Request& request, Clock::time_point now,
                        Actions& out) {
  Agent& sender = agents_.at(agent);
  sender.heard = now;
  std::visit(Cases{[&](const Heartbeat& beat) {
                     out.letters.push_back({agent, beat});
                   },
                   [&](const Arrive& arrive) { OnArrive(agent, arrive, out); },
                   [&](const Depart& depart) { OnDepart(agent, depart, out); },
                   [&](const Report& report) { OnReport(agent, report, now, out); },
                   [&](const SetKey& set) { keys_.Set(set, out); },
                   [&](const GetKey& get) { OnGetKey(agent, get, out); },
                   [&](const Goodbye&) { sender.said_goodbye = true; }},
             request);
}

void Membership::Disconnect(AgentId agent, Actions& out) {
  succession_.Forget(agent);
  const std::vector<int64_t> orphans = WorkersOf(agent);
  const Agent gone = std::move(agents_.extract(agent).mapped());
  for (const int64_t id : orphans) {
    SetWaiting(workers_[id], false);
    workers_[id].agent.reset();
  }
  if (orphans.empty()) return;
  suspicions_ = {};
  const Failure cause{.kind = gone.said_goodbye ? Kind::kAgentLeft : Kind::kAgentDied,
                      .suspects = {{gone.host.name}}};
  if (unconfirmed_exit_ && unconfirmed_exit_->first.suspects.front().host == gone.host.name) {
    Fail(unconfirmed_exit_->first, out);
  }
  if (gone.member && !gone.said_goodbye) Fail(cause, out);
  // Elastic workers may come back through a new agent, and a launcher reports those that do not.
  if (!policy_.elastic && (batches_ == 0 || !gone.said_goodbye)) Abandon(cause, out);
}

void Membership::Add(const std::vector<int64_t>& workers, bool awaited) {
  for (const int64_t id : workers) {
    workers_[id] = {.batch = batches_, .expected = awaited || batches_ == 0};
  }
  has_newcomers_ = batches_ > 0;
  if (batches_++ == 0) size_ = static_cast<int>(workers.size());
}

void Membership::Retire(const std::vector<int64_t>& workers, Actions& out) {
  bool running = false;
  for (const int64_t id : workers) {
    const auto found = workers_.find(id);
    if (found == workers_.end()) continue;
    if (found->second.veteran) {
      has_retirees_ = found->second.retiring = true;
      running |= !found->second.waiting;
    } else {
      Remove(id, Retired(), out);
    }
  }
  if (running && !failure_) Broadcast(HostsUpdated{generation_, kHostsRemoved}, out);
  Advance(out);
}

void Membership::Reinstate(int64_t worker, Actions& out) {
  const auto found = workers_.find(worker);
  if (found == workers_.end() || !std::exchange(found->second.retiring, false)) return;
  out.news.emplace_back(Reinstated{worker});
  Advance(out);
}

void Membership::End(const std::vector<int64_t>& workers, const Failure& cause, bool failed,
                     Actions& out) {
  if (!policy_.elastic) {
    if (failed) FailOnLaunchersWord(cause, out);
    Abandon(cause, out);
    return;
  }
  for (const int64_t id : workers) {
    const auto found = workers_.find(id);
    if (found == workers_.end()) continue;
    if (failed && found->second.veteran) FailOnLaunchersWord(cause, out);
    Remove(id, absl::AbortedError(Describe(cause)), out);
  }
  Advance(out);
}

// A rank that was told of a failure or a shutdown may exit at once. Relayed, the news of that exit
// could overtake the true cause on its way to a slow agent.
void Membership::FailOnLaunchersWord(const Failure& cause, Actions& out) {
  if (!cause.IsEndOfProcess()) return Fail(cause, out);
  if (failure_ || has_departure_ || unconfirmed_exit_) return;
  const bool has_witness = std::ranges::any_of(agents_, [&](const auto& entry) {
    return entry.second.member && entry.second.host.name == cause.suspects.front().host;
  });
  if (!has_witness) return Fail(cause, out);
  unconfirmed_exit_.emplace(cause, last_tick_.value_or(Clock::time_point()) + policy_.report_grace);
}

void Membership::Tick(Clock::time_point now, Actions& out) {
  // If this process was itself held up, the silence was not the agents'.
  if (now - last_tick_.value_or(now) > 2 * kHeartbeatPeriod) {
    for (auto& [id, agent] : agents_) agent.heard = now;
    if (unconfirmed_exit_) unconfirmed_exit_->second = now + policy_.report_grace;
  }
  last_tick_ = now;
  // The agent sees no exit if, say, a wrapper script has ended and has left the rank running.
  if (unconfirmed_exit_ && now >= unconfirmed_exit_->second) Fail(unconfirmed_exit_->first, out);
  // Newcomers may wait for as long as the running generation likes.
  const bool held_up = std::ranges::any_of(workers_, [&](const auto& entry) {
    return entry.second.waiting && (entry.second.veteran || generation_ == 0);
  });
  waiting_since_ = held_up ? std::optional(waiting_since_.value_or(now)) : std::nullopt;
  if (!held_up) reminded_ = {};
  // A healthy generation uses the rendezvous only to open connections, so is not judged by it.
  if (!held_up && !failure_) return;

  for (const auto& [id, agent] : agents_) {
    if (now - agent.heard <= policy_.silence) continue;
    GiveUp(WorkersOf(id),
           {.kind = Kind::kHostSilent,
            .suspects = {{agent.host.name}},
            .amount = Seconds(policy_.silence)},
           out);
  }
  if (waiting_since_) JudgeAbsent(now - *waiting_since_, out);
}

void Membership::JudgeAbsent(Clock::duration waited, Actions& out) {
  std::vector<int64_t> absent;
  std::vector<int64_t> stuck;  // Those that were training, whose absence is a stall.
  for (const auto& [id, worker] : workers_) {
    if (!worker.waiting) absent.push_back(id);
    if (!worker.waiting && worker.veteran) stuck.push_back(id);
  }
  if (policy_.reminder && waited - reminded_ >= *policy_.reminder && !absent.empty()) {
    reminded_ = waited;
    out.news.emplace_back(Overdue{absent, waited});
  }
  if (!policy_.elastic) return;
  if (stall_limit_ && waited > *stall_limit_ && !stuck.empty()) {
    return GiveUp(stuck, {.kind = Kind::kWorkerDidNotRejoin, .amount = Seconds(*stall_limit_)},
                  out);
  }
  if (waited <= policy_.patience) return;
  const double patience = Seconds(policy_.patience);
  if (CountReady() >= policy_.min_size) {
    return GiveUp(absent, {.kind = Kind::kWorkerDidNotStart, .amount = patience}, out);
  }
  Abandon(NotViable(absl::StrCat("only ", CountReady(), " of the ", policy_.min_size,
                                 " workers needed were ready within the elastic timeout of ",
                                 patience, " s")),
          out, absl::StatusCode::kDeadlineExceeded);
}

void Membership::OnReport(AgentId agent, const Report& report, Clock::time_point now,
                          Actions& out) {
  const std::string& host = agents_.at(agent).host.name;
  std::optional<Failure> departure;
  if (report.generation == generation_) {
    if (report.departure) {
      departure = WithWorkers(*report.departure);
      has_departure_ = true;
      unconfirmed_exit_.reset();
    }
    if (report.failure) {
      Fail(WithWorkers(*report.failure), out);
      if (report.failure->kind != Kind::kRankLeft) suspicions_.Hear(host, report, now - formed_);
    }
  }
  out.news.emplace_back(HostDetails{report.generation, host, report.details, departure});
}

void Membership::OnArrive(AgentId agent, const Arrive& arrive, Actions& out) {
  if (succession_.Holds(agent, arrive.worker, arrive)) return;
  if (workers_.contains(arrive.worker) && workers_[arrive.worker].veteran) {
    out.news.emplace_back(Returned{arrive.worker});
  }
  absl::Status refusal = verdict_;
  if (const auto found = removed_.find(arrive.worker); found != removed_.end()) {
    refusal = found->second;
  } else if (refusal.ok()) {
    refusal = Check(agent, arrive);
    // This worker's place would stay empty, and the others would wait for ever.
    if (!refusal.ok() && !policy_.elastic) {
      Abandon(NotViable(std::string(refusal.message())), out, refusal.code());
    }
  }
  if (!refusal.ok()) return Refuse(agent, arrive.worker, refusal, out);
  if (!first_agent_) {
    first_agent_ = agents_.at(agent);
    first_choice_.emplace(AsksForEncryption(arrive.settings),
                          DescribeArrival(arrive, first_agent_->host));
  }
  if (batches_ == 0) size_ = arrive.size;
  Worker& worker = workers_[arrive.worker];
  worker.agent = agent;
  worker.settings = arrive.settings;
  worker.awaits_state = NumberIn(arrive.settings, "HVD_AWAITS_STATE") > 0;
  SetWaiting(worker, true);
  if (const int needed = NumberIn(arrive.settings, "HVD_RANKS_NEEDED");
      policy_.elastic && needed > policy_.min_size) {
    policy_.min_size = needed;
    out.news.emplace_back(RanksNeeded{needed});
  }
  Advance(out);
}

absl::Status Membership::Check(AgentId agent, const Arrive& arrive) const {
  const Agent& sender = agents_.at(agent);
  if (first_agent_ && first_agent_->protocol != sender.protocol) {
    return absl::InvalidArgumentError(
        absl::StrCat("the agent on host ", sender.host.name, " speaks protocol ", sender.protocol,
                     ", but the agent on host ", first_agent_->host.name, " speaks ",
                     first_agent_->protocol, "; install the same version of hvd on every host"));
  }
  const std::string who = DescribeArrival(arrive, sender.host);
  if (first_choice_ && first_choice_->first != AsksForEncryption(arrive.settings)) {
    const auto& [first_asks, first] = *first_choice_;
    return absl::InvalidArgumentError(first_asks ? EncryptionComplaint(first, who)
                                                 : EncryptionComplaint(who, first));
  }
  if (!policy_.elastic && (batches_ > 0 || waiting_ > 0) && arrive.size != size_) {
    return absl::InvalidArgumentError(
        absl::StrCat(who, " says that the job has ", arrive.size, " ranks, but ",
                     batches_ > 0 ? "the launcher started " : "earlier ranks said ", size_));
  }
  const auto found = workers_.find(arrive.worker);
  if (found == workers_.end()) {
    if (batches_ == 0 && arrive.worker >= 0 && arrive.size > 0) return absl::OkStatus();
    return absl::InvalidArgumentError(absl::StrCat(who, " is not a rank of this job"));
  }
  const Worker& rival = found->second;
  if (rival.agent && (rival.waiting || (*rival.agent != agent && !policy_.elastic))) {
    return absl::InvalidArgumentError(absl::StrCat(who, " has the same rank as a process on host ",
                                                   agents_.at(*rival.agent).host.name));
  }
  return absl::OkStatus();
}

void Membership::OnDepart(AgentId agent, const Depart& depart, Actions& out) {
  if (succession_.Holds(agent, depart.worker, depart)) return;
  const auto found = workers_.find(depart.worker);
  const bool was_waiting = found != workers_.end() && found->second.waiting;
  if (found != workers_.end() && found->second.agent == agent) SetWaiting(found->second, false);
  if (!depart.end) return;
  if (depart.told) out.news.emplace_back(WorkerTold{LauncherId(depart.worker)});
  if (!policy_.elastic) {
    // A launcher reports the end of the whole worker, which may be a script with more to run.
    if (batches_ > 0) return;
    Abandon(*depart.end, out);
    succession_.NoteEnd(depart.worker);
    if (succession_.HaveAllEnded(size_)) StartNextProgram(out);
  } else if (found != workers_.end() && (was_waiting || depart.end->wait_status != 0)) {
    // The worker stays expected until the launcher has decided who else goes with it.
    out.news.emplace_back(WorkerLost{depart.worker, *depart.end});
  }
}

void Membership::StartNextProgram(Actions& out) {
  verdict_ = absl::OkStatus();
  workers_.clear();
  failure_.reset();
  first_agent_.reset();
  first_choice_.reset();
  for (const auto& [agent, request] : succession_.Advance()) {
    Handle(agent, request, agents_.at(agent).heard, out);
  }
}

void Membership::OnGetKey(AgentId agent, const GetKey& get, Actions& out) {
  const std::optional<int> host = HostOfNameKey(get.key);
  if (!host || !latest_ || get.generation != generation_ || *host >= std::ssize(latest_->hosts)) {
    return keys_.Get(agent, get, out);
  }
  out.letters.push_back({agent, Value{generation_, get.key, latest_->hosts[*host].name}});
}

void Membership::SetWaiting(Worker& worker, bool waiting) {
  waiting_ += static_cast<int>(waiting) - static_cast<int>(std::exchange(worker.waiting, waiting));
}

void Membership::Remove(int64_t id, const absl::Status& reason, Actions& out) {
  Worker worker = std::move(workers_.extract(id).mapped());
  if (worker.waiting && worker.agent) Refuse(*worker.agent, id, reason, out);
  SetWaiting(worker, false);
  removed_[id] = reason;
  suspicions_ = {};
}

void Membership::Refuse(AgentId agent, int64_t worker, const absl::Status& reason,
                        Actions& out) const {
  out.letters.push_back({agent, Refused{worker, reason}});
  // The other codes are for a worker that is retired, or is itself set up wrongly.
  if (absl::IsAborted(reason) || absl::IsDeadlineExceeded(reason)) {
    out.news.emplace_back(WorkerTold{LauncherId(worker)});
  }
}

void Membership::GiveUp(const std::vector<int64_t>& workers, const Failure& cause, Actions& out) {
  if (workers.empty()) return;
  const auto cause_for = [&](int64_t id) {
    Failure own = cause;
    if (!own.suspects.empty()) return own;
    const std::optional<AgentId> agent = workers_.at(id).agent;
    own.suspects = {{.host = agent ? agents_.at(*agent).host.name : "", .worker = LauncherId(id)}};
    return own;
  };
  for (const int64_t id : workers) out.news.emplace_back(WorkerLost{LauncherId(id), cause_for(id)});
  End(workers, cause_for(workers.front()), /*failed=*/true, out);
  // A static membership keeps its workers, and must not give them up again.
  for (const int64_t id : workers) {
    if (workers_.contains(id)) workers_[id].agent.reset();
  }
}

void Membership::Abandon(const Failure& cause, Actions& out, absl::StatusCode code) {
  if (!verdict_.ok()) return;
  // In a static job, an exit that comes after a failure is most likely its consequence.
  const bool follows =
      !policy_.elastic && cause.IsEndOfProcess() && failure_ && failure_->kind != Kind::kRankLeft;
  verdict_ = {code, Describe(follows ? *failure_ : cause)};
  if (policy_.elastic) out.news.emplace_back(Abandoned{cause});
  for (auto& [id, worker] : workers_) {
    const absl::Status reason = worker.retiring ? Retired() : verdict_;
    if (worker.waiting && worker.agent) Refuse(*worker.agent, id, reason, out);
    SetWaiting(worker, false);
  }
}

void Membership::Fail(const Failure& cause, Actions& out) {
  if (generation_ == 0 || failure_) return;
  const Failed failed{generation_, cause};
  failure_ = failed.cause;
  unconfirmed_exit_.reset();
  Broadcast(failed, out);
  out.news.emplace_back(failed);
  keys_.Close(Describe(failed.cause), out);
}

void Membership::Broadcast(const Notice& notice, Actions& out) const {
  for (const auto& [id, agent] : agents_) {
    if (agent.member) out.letters.push_back({id, notice});
  }
}

void Membership::Advance(Actions& out) {
  if (!verdict_.ok()) return;
  if (!policy_.elastic) {
    if (waiting_ > 0 && waiting_ == size_) Form(out);
    return;
  }
  const auto any = [&](auto test) {
    return std::ranges::any_of(workers_, [&](const auto& entry) { return test(entry.second); });
  };
  if (has_retirees_) ReleaseRetirees(out);
  if (generation_ > 0 && !any([](const Worker& worker) { return worker.veteran; })) {
    Abandon(NotViable("no worker that holds the job's state is left"), out);
    return;
  }
  // This runs for each arrival, so the common case must not look at every worker.
  has_newcomers_ = has_newcomers_ && any([](const Worker& worker) { return !worker.expected; });
  if (!has_newcomers_ && waiting_ < std::ssize(workers_)) return;
  if (has_newcomers_) AdmitCompleteBatches(out);
  if (any([](const Worker& worker) { return worker.expected && !worker.waiting; })) return;
  const auto ready = std::ranges::count_if(
      workers_, [](const auto& entry) { return entry.second.expected && !entry.second.retiring; });
  if (ready < policy_.min_size || DropSuspect(out)) return;
  if (failure_ && suspicions_.IsHopeless()) {
    Abandon(NotViable(absl::StrCat(
                "the job has failed ", Suspicions::kFailuresWithoutSuspect,
                " times in a row, and no host stands out as the cause: ", Describe(*failure_))),
            out);
    return;
  }
  if (policy_.reset_limit && generation_ > *policy_.reset_limit) {
    Abandon(
        NotViable(absl::StrCat("the job has exceeded its reset limit of ", *policy_.reset_limit)),
        out);
    return;
  }
  Form(out);
}

// One of them is kept until a worker that stays has arrived with the job's state.
void Membership::ReleaseRetirees(Actions& out) {
  std::vector<int64_t> leavers;
  bool state_is_safe = false;
  for (const auto& [id, worker] : workers_) {
    state_is_safe |= worker.waiting && !worker.retiring && worker.holds_state();
  }
  for (const auto& [id, worker] : workers_) {
    if (!worker.waiting || !worker.retiring) continue;
    if (!worker.holds_state() || std::exchange(state_is_safe, true)) leavers.push_back(id);
  }
  for (const int64_t id : leavers) Remove(id, Retired(), out);
  has_retirees_ = std::ranges::any_of(workers_, [](const auto& it) { return it.second.retiring; });
}

int Membership::CountReady() const {
  return static_cast<int>(std::ranges::count_if(
      workers_, [](const auto& entry) { return entry.second.waiting && !entry.second.retiring; }));
}

bool Membership::DropSuspect(Actions& out) {
  const std::optional<Failure> verdict = latest_ ? suspicions_.Verdict(*latest_) : std::nullopt;
  if (!verdict) return false;
  const std::string& host = verdict->suspects.front().host;
  std::vector<int64_t> ids;
  for (const auto& [id, worker] : workers_) {
    if (worker.agent && agents_.at(*worker.agent).host.name == host) ids.push_back(id);
  }
  GiveUp(ids, *verdict, out);
  return !ids.empty();
}

void Membership::AdmitCompleteBatches(Actions& out) {
  std::set<int64_t> incomplete;
  for (const auto& [id, worker] : workers_) {
    if (!worker.waiting) incomplete.insert(worker.batch);
  }
  bool admitted = false;
  for (auto& [id, worker] : workers_) {
    if (worker.expected || incomplete.contains(worker.batch)) continue;
    admitted = worker.expected = true;
    worker.batch = batches_;
  }
  if (!admitted) return;
  ++batches_;
  if (!failure_) Broadcast(HostsUpdated{generation_, kHostsAdded}, out);
}

void Membership::Form(Actions& out) {
  auto next = std::make_shared<Generation>();
  next->number = ++generation_;
  next->nonce = absl::StrCat(nonce_, "-", generation_);
  std::map<AgentId, size_t> places;
  // Rank 0 must hold the state, and a worker that was added earlier may be admitted later.
  std::set<std::tuple<bool, bool, int64_t, int64_t>> by_seniority;
  for (const auto& [id, worker] : workers_) {
    if (!worker.expected || !worker.waiting || !worker.agent) continue;
    by_seniority.emplace(!worker.veteran, worker.awaits_state, worker.batch, id);
  }
  int rank = 0;
  worker_of_rank_.clear();
  for (const auto& seniority : by_seniority) {
    const int64_t id = std::get<3>(seniority);
    Worker& worker = workers_[id];
    if (rank == 0) next->settings = worker.settings;
    const auto [place, is_new] = places.try_emplace(*worker.agent, next->hosts.size());
    if (is_new) next->hosts.push_back(agents_.at(*worker.agent).host);
    next->hosts[place->second].workers.push_back(id);
    next->hosts[place->second].ranks.push_back(rank++);
    worker_of_rank_.push_back(id);
    worker.veteran = true;
    worker.settings.clear();
    SetWaiting(worker, false);
  }
  for (auto& [id, agent] : agents_) agent.member = places.contains(id);
  latest_ = next;
  failure_.reset();
  has_departure_ = false;
  unconfirmed_exit_.reset();
  waiting_since_.reset();
  formed_ = last_tick_.value_or(Clock::time_point());
  stall_limit_ = StallTime(next->settings, "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS");
  keys_.Open(generation_, out);
  for (const auto& [agent, place] : places) {
    out.letters.push_back({agent, Formed{next, static_cast<int>(place)}});
  }
  out.news.emplace_back(Formed{next});
  if (has_retirees_) Broadcast(HostsUpdated{generation_, kHostsRemoved}, out);
}

std::vector<int64_t> Membership::WorkersOf(AgentId agent) const {
  std::vector<int64_t> ids;
  for (const auto& [id, worker] : workers_) {
    if (worker.agent == agent) ids.push_back(id);
  }
  return ids;
}

int64_t Membership::LauncherId(int64_t worker) const {
  return worker >= 0 && worker < std::ssize(subset_) ? subset_[worker] : worker;
}

Failure Membership::WithWorkers(Failure failure) const {
  for (Suspect& suspect : failure.suspects) {
    if (suspect.worker >= 0 || suspect.rank < 0) continue;
    if (suspect.rank < std::ssize(worker_of_rank_)) {
      suspect.worker = LauncherId(worker_of_rank_[suspect.rank]);
    }
  }
  return failure;
}

}  // namespace hvd::rendezvous
