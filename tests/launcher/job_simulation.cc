#include "tests/launcher/job_simulation.h"

#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <functional>
#include <map>
#include <random>
#include <set>

#include "absl/strings/str_cat.h"
#include "launcher/job/policy.h"

namespace hvd::launcher {
namespace {

namespace rv = rendezvous;
using Kind = Failure::Kind;
using Millis = int64_t;

constexpr Millis kTimeLimit = 600'000;
constexpr int kKilled = SIGKILL, kRaised = W_EXITCODE(1, 0);

struct Process {
  enum class State { kLoading, kWaiting, kTraining, kBusy, kEnded };

  std::string host;
  State state = State::kLoading;
  int rank = 0;
  bool told = false;
};

// A host's supervisor and agent.
struct Machine {
  bool open = false, dead = false;
  bool blocks_inbound = false, blocks_outbound = false;
  std::optional<rv::AgentId> agent;
  std::shared_ptr<const Generation> generation;  // While it runs one.
  int64_t newest_generation = 0;
};

class Simulation {
 public:
  Simulation(JobKind kind, unsigned seed) : kind_(kind), random_(seed), options_(MakeOptions()) {}

  JobHistory Run() {
    if (kind_ == JobKind::kElastic) Tell(event::Discovered{listed_});
    Tick();
    while (!policy_.exit_code() && history_.violation.empty()) {
      const auto next = events_.extract(events_.begin());
      now_ = next.key();
      next.mapped()();
      policy_.Advance(Now(), [this](const Action& action) { Perform(action); });
      Require(now_ < kTimeLimit, "the job never ends");
    }
    if (history_.violation.empty()) CheckEnd();
    return history_;
  }

 private:
  PolicyOptions MakeOptions() {
    PolicyOptions options{.elastic = kind_ != JobKind::kStatic, .seed = 1};
    for (int host = 3 + Below(3); host > 0; --host) AddHost();
    options.size = static_cast<int>(CountSlots(listed_));
    options.min_size = options.elastic ? 1 : options.size;
    options.max_size = kind_ == JobKind::kElastic ? 100 : options.size;
    if (kind_ == JobKind::kStatic) options.hosts = listed_;
    if (kind_ == JobKind::kElastic) options.source = PolicyOptions::Source::kDiscovery;
    if (kind_ == JobKind::kOffered) options.source = PolicyOptions::Source::kOffers;
    if (options.elastic && Below(2) == 0) {
      options.backoff = {std::chrono::seconds(3), std::chrono::seconds(20)};
    }
    return options;
  }
  void AddHost() {
    listed_.push_back({absl::StrCat("h", machines_.size()), 1 + Below(3)});
    machines_[listed_.back().name];
  }

  // Time and routes. ------------------------------------------------------------------------------

  int Below(size_t limit) { return static_cast<int>(random_() % limit); }
  Clock::time_point Now() const { return Clock::time_point(std::chrono::milliseconds(now_)); }
  void After(Millis delay, std::function<void()> event) {
    events_.emplace(now_ + delay, std::move(event));
  }
  // Each route keeps its order. Now and then one is slow, so that news overtakes it by another.
  void Send(const std::string& route, std::function<void()> event) {
    Millis& last = routes_[route];
    last = std::max(last, now_ + (Below(6) == 0 ? Below(400) : Below(5)));
    events_.emplace(last, std::move(event));
  }
  void Log(const std::string& line) { absl::StrAppend(&log_, "\n", now_, " ", line); }
  void Require(bool holds, const std::string& otherwise) {
    if (!holds && history_.violation.empty()) history_.violation = otherwise + log_;
  }

  void Tick() {
    Decide([&](rv::Actions& out) { job_.Tick(Now(), out); });
    for (const auto& [host, machine] : machines_) {
      if (machine.agent && now_ % 1000 == 0) Request(host, rv::Heartbeat{});
    }
    After(250, [this] { Tick(); });
  }

  // The launcher and the rendezvous. --------------------------------------------------------------

  void Tell(Event event) { policy_.Handle(std::move(event), Now()); }
  void TellFrom(const std::string& host, const Event& event) {
    Send("supervisor " + host, [=, this] { Tell(event); });
  }

  void Perform(const Action& action) {
    std::visit(rv::Cases{[](const action::Serve&) {}, [](const action::SeatSpares&) {},
                         [&](const action::OpenHost& it) { Open(it.host); },
                         [&](const action::CloseHost& it) {
                           Send("to " + it.host, [=, this] { Close(it.host); });
                         },
                         [&](const action::StartWorkers& it) {
                           for (const int64_t id : it.workers) Start(id);
                         },
                         [&](const action::StopWorkers& it) {
                           for (const int64_t id : it.workers) {
                             Send("to " + HostOf(id), [=, this] { Exit(id, kKilled); });
                           }
                         },
                         [&](const action::Want& it) { Offer(it.count); },
                         [&](const action::Say& it) { Log(it.message); },
                         [&](const action::Edit& it) {
                           if (const auto* end = std::get_if<action::End>(&it))
                             CheckDismissal(*end);
                           Decide([&](rv::Actions& out) { Apply(it, job_, out); });
                         }},
               action);
  }
  std::string HostOf(int64_t id) const { return policy_.workers().at(id).slot.host; }

  void Offer(int wanted) {
    std::vector<Slot> slots;
    for (; offers_on_their_way_ < wanted; ++offers_on_their_way_) {
      slots.push_back({listed_[Below(listed_.size())].name});
    }
    if (slots.empty()) return;
    After(Below(2000), [=, this] {
      offers_on_their_way_ -= static_cast<int>(slots.size());
      Tell(event::Offered{slots});
    });
  }

  void Decide(const std::function<void(rv::Actions&)>& decide) {
    rv::Actions actions;
    decide(actions);
    for (const rv::News& news : actions.news) {
      if (std::holds_alternative<rv::Formed>(news)) OnGenerationFormed();
      Send("news", [=, this] { Tell(news); });
    }
    for (const auto& [agent, notice] : actions.letters) {
      const std::string host = host_of_agent_.at(agent);
      Send("notices " + host, [this, host, agent = agent, notice = notice] {
        if (machines_[host].agent == agent) Hear(host, notice);
      });
    }
  }

  // Supervisors. ----------------------------------------------------------------------------------

  void Open(const std::string& host) {
    Machine& machine = machines_[host];
    Require(!std::exchange(machine.open, true), "a host is opened twice");
    if (machine.dead) return LoseSupervisor(host);
    After(Below(300), [=, this] { TellFrom(host, event::HostReady{host}); });
  }
  void LoseSupervisor(const std::string& host) {
    TellFrom(host, event::HostLost{{Kind::kSupervisorFailed, {{host}}, "ssh has ended"}});
    Close(host);
  }
  void Close(const std::string& host) {
    if (!machines_[host].open) return;
    for (const auto& [id, process] : processes_) {
      if (process.host == host) Exit(id, SIGTERM);
    }
    StopAgent(host, /*in_good_order=*/true);
    machines_[host].open = false;
    // A supervisor ends only when its agent has handed the rendezvous its last words.
    Send("requests " + host,
         [=, this] { Send("news", [=, this] { TellFrom(host, event::HostClosed{host}); }); });
  }
  void Start(int64_t id) {
    Require(started_.insert(id).second, "a worker starts twice");
    const std::string host = HostOf(id);
    Send("to " + host, [=, this] {
      if (!machines_[host].open) return;
      processes_[id].host = host;
      After(Below(1500), [=, this] { Arrive(id); });
    });
  }

  // Agents. ---------------------------------------------------------------------------------------

  void Request(const std::string& host, const rv::Request& request) {
    std::optional<rv::AgentId>& agent = machines_[host].agent;
    if (!agent) {
      agent = host_of_agent_.size();
      host_of_agent_.push_back(host);
      Send("requests " + host, [=, this, id = *agent] { Membership().Connect(id, {host}, Now()); });
    }
    Send("requests " + host, [=, this, id = *agent] {
      Decide([&](rv::Actions& out) { Membership().Handle(id, request, Now(), out); });
    });
  }
  rv::Membership& Membership() { return job_.Find(""); }

  void StopAgent(const std::string& host, bool in_good_order) {
    Machine& machine = machines_[host];
    if (!machine.agent) return;
    if (in_good_order) Request(host, rv::Goodbye{});
    Send("requests " + host, [this, id = *machine.agent] {
      Decide([&](rv::Actions& out) { Membership().Disconnect(id, out); });
    });
    if (machine.generation) Spread(host, {Kind::kAgentDied, {{host}}});
    machine.agent.reset();
    machine.generation.reset();
  }

  void Hear(const std::string& host, const rv::Notice& notice) {
    std::visit(rv::Cases{[&](const rv::Formed& it) { Begin(host, it.generation); },
                         [&](const rv::Failed& it) { End(host, it.generation, it.cause); },
                         [&](const rv::Refused& it) {
                           if (!IsIn(it.worker, Process::State::kWaiting)) return;
                           ExitSoon(it.worker, absl::IsNotFound(it.reason) ? 0 : kRaised);
                         },
                         [&](const rv::HostsUpdated& it) {
                           // At the next commit, some rank shuts down to start again.
                           After(Below(500), [=, this] { Leave(host, it.generation); });
                         },
                         [](const auto&) {}},
               notice);
  }

  void Begin(const std::string& host, const std::shared_ptr<const Generation>& generation) {
    Machine& machine = machines_[host];
    Require(!machine.generation, "an agent is in two generations");
    machine.generation = generation;
    machine.newest_generation = generation->number;
    const Host& own = *std::ranges::find(generation->hosts, host, &Host::name);
    std::optional<int> absent;
    for (size_t i = 0; i < own.workers.size(); ++i) {
      Process& process = processes_[own.workers[i]];
      if (process.state != Process::State::kWaiting) absent = own.ranks[i];
      if (process.state == Process::State::kWaiting) {
        process = {host, Process::State::kTraining, own.ranks[i]};
      }
    }
    if (absent) End(host, generation->number, {Kind::kRankLeftWhileForming, {{host, *absent}}});
    for (const Connection& connection : ConnectionsOf(host, *generation)) {
      if (connection.works || !connection.opened_here) continue;
      const Failure cause{Kind::kConnectionBroken, {{connection.peer}}, "refused", host};
      After(1000, [=, this] { End(host, generation->number, cause); });
    }
  }

  // Children open the tree's connections, and the greater name opens Gloo's.
  std::vector<Connection> ConnectionsOf(const std::string& host, const Generation& generation) {
    std::vector<Connection> connections;
    const auto add = [&](const std::string& from, const std::string& to) {
      const bool works = !machines_[from].blocks_outbound && !machines_[to].blocks_inbound;
      // The host that should have accepted a connection knows nothing of one that never came.
      if (works || from == host)
        connections.push_back({from == host ? to : from, from == host, works});
    };
    const std::string& root = generation.hosts[0].name;
    for (const Host& other : generation.hosts) {
      if (other.name == host) continue;
      add(std::max(host, other.name), std::min(host, other.name));
      if (host == root) add(other.name, host);
      if (other.name == root) add(host, root);
    }
    return connections;
  }

  // Along the tree.
  void Spread(const std::string& from, const Failure& cause) {
    const Generation& generation = *machines_[from].generation;
    for (const Host& host : generation.hosts) {
      if (host.name != from) Deliver(host.name, generation.number, cause);
    }
  }
  void Deliver(const std::string& host, int64_t number, const Failure& cause) {
    Send("tree " + host, [=, this] {
      const Machine& machine = machines_[host];
      if (machine.agent && machine.newest_generation < number) {
        return After(10, [=, this] { Deliver(host, number, cause); });
      }
      End(host, number, cause);
    });
  }

  void End(const std::string& host, int64_t number, const Failure& cause) {
    Machine& machine = machines_[host];
    if (!machine.generation || machine.generation->number != number) return;
    Log(absl::StrCat(host, " ends generation ", number, ": ", Describe(cause)));
    Spread(host, cause);
    rv::Report report{.generation = number};
    (cause.kind == Kind::kRankLeft ? report.departure : report.failure) = cause;
    // Sometimes a rank that is told of a shutdown exits before all have finished closing.
    if (report.departure && number != last_generation_ && Below(2) == 0) report.failure = cause;
    if (cause.IsAboutConnection()) report.connections = ConnectionsOf(host, *machine.generation);
    if (cause.kind == Kind::kConnectionBroken) {
      failed_with_two_hosts_ = machine.generation->hosts.size() == 2;
    }
    machine.generation.reset();
    Request(host, report);
    if (kind_ == JobKind::kStatic && culprit_ && !stopping_) {
      Require(NamesCulprit(cause), "ranks are told of a consequence: " + Describe(cause));
    }
    for (auto& [id, process] : processes_) {
      if (process.host == host && process.state == Process::State::kTraining) React(id, number);
    }
  }

  // Workers. --------------------------------------------------------------------------------------

  bool IsIn(int64_t id, Process::State state) {
    return processes_.contains(id) && processes_[id].state == state;
  }
  void Arrive(int64_t id) {
    Process& process = processes_[id];
    if (process.state == Process::State::kEnded) return;
    process.state = Process::State::kWaiting;
    process.told = false;
    Request(process.host, rv::Arrive{id, options_.size});
  }
  void React(int64_t id, int64_t generation) {
    Process& process = processes_[id];
    process.state = Process::State::kBusy;
    if (generation == last_generation_) {
      // Training is done. One worker may still fail, as when it saves the model.
      const bool fails = culprit_ && culprit_->worker == id;
      return ExitSoon(id, fails ? kRaised : 0);
    }
    process.told = true;
    if (!options_.elastic) return ExitSoon(id, kRaised);
    After(Below(100), [=, this] { Arrive(id); });
  }
  // Half of the workers exit hard, before anybody else has had time to hear anything.
  void ExitSoon(int64_t id, int status) {
    processes_[id].state = Process::State::kBusy;
    After(Below(2) == 0 ? 0 : Below(1500), [=, this] { Exit(id, status); });
  }
  void Exit(int64_t id, int status) {
    if (!processes_.contains(id) || IsIn(id, Process::State::kEnded)) return;
    Process& process = processes_[id];
    const Process::State was = std::exchange(process.state, Process::State::kEnded);
    const std::string& host = process.host;
    if (machines_[host].dead) return;
    TellFrom(host, event::Exited{id, status});
    if (was == Process::State::kLoading || !machines_[host].agent) return;
    Failure end{
        .kind = Kind::kRankEnded, .suspects = {{host, process.rank}}, .wait_status = status};
    if (was == Process::State::kTraining) End(host, machines_[host].newest_generation, end);
    end.suspects = {{.host = host, .worker = id}};
    if (status != 0 || !options_.elastic) Request(host, rv::Depart{id, end, process.told});
  }
  std::vector<int64_t> Training(const std::string& host = "") const {
    std::vector<int64_t> ids;
    for (const auto& [id, process] : processes_) {
      if (process.state != Process::State::kTraining) continue;
      if (host.empty() || process.host == host) ids.push_back(id);
    }
    return ids;
  }
  void Leave(const std::string& host, int64_t generation) {
    const std::vector<int64_t> ids = Training(host);
    if (!ids.empty()) End(host, generation, {Kind::kRankLeft, {{host, processes_[ids[0]].rank}}});
  }

  // The story. ------------------------------------------------------------------------------------

  // Once a generation has trained for a while, a fault comes, or the end of training.
  void OnGenerationFormed() {
    const int number = ++history_.generations;
    After(3000 + Below(3000), [=, this] { MoveOn(number); });
  }
  void MoveOn(int generation) {
    const std::vector<int64_t> ids = Training();
    if (generation != history_.generations || ids.empty()) return;
    const int64_t id = ids[Below(ids.size())];
    const std::string host = processes_[id].host;
    const bool intact = std::ranges::all_of(machines_[host].generation->hosts, [&](const Host& it) {
      return Training(it.name).size() == it.workers.size();
    });
    if (!intact) return;
    const size_t hosts = machines_[host].generation->hosts.size();
    if (kind_ == JobKind::kStatic) {
      StaticFault(id, host);
    } else if (history_.faults < 5 && hosts > 2 && Below(5) > 0) {
      ElasticFault(id, host);
      // Some faults change nothing.
      After(8000, [=, this] { MoveOn(generation); });
    } else {
      FinishTraining(host);
    }
  }
  void FinishTraining(const std::string& host) {
    Log("training is done");
    last_generation_ = history_.generations;
    Leave(host, last_generation_);
  }

  void StaticFault(int64_t id, const std::string& host) {
    const int choice = Below(8);
    Log(absl::StrCat("fault ", choice, " for worker ", id, " on ", host));
    if (choice == 0) return FinishTraining(host);
    ++history_.faults;
    if (choice == 1) {
      stopping_ = true;
      expected_exit_code_ = 128 + SIGINT;
      return Tell(event::Signalled{SIGINT});
    }
    expected_exit_code_ = kJobFailed;
    guilty_.insert(host);
    culprit_ = {host, processes_[id].rank, id};
    if (choice == 2) return Exit(id, kKilled);
    if (choice == 3) {
      culprit_ = {host};
      return KillHost(host);
    }
    if (choice == 4) {
      // The ranks hear of a shutdown that is nobody's fault.
      stopping_ = true;
      return FinishTraining(host);
    }
    // An exception, an early exit(0) and a hang all follow a shutdown in good order.
    processes_[id].state = Process::State::kBusy;
    End(host, 1, {Kind::kRankLeft, {{host, culprit_->rank}}});
    if (choice < 7) ExitSoon(id, choice == 5 ? kRaised : 0);
  }

  void ElasticFault(int64_t id, const std::string& host) {
    const int choice = kind_ == JobKind::kOffered ? Below(2) : Below(9);
    Log(absl::StrCat("fault ", choice, " for worker ", id, " on ", host));
    ++history_.faults;
    Machine& machine = machines_[host];
    if (choice == 0) {
      guilty_.insert(host);
      crashed_.insert(id);
      Exit(id, kKilled);
    } else if (choice == 1) {  // The supervisor replaces the agent, and nobody is lost.
      StopAgent(host, /*in_good_order=*/false);
      for (const int64_t orphan : Training(host)) React(orphan, machine.newest_generation);
      for (const auto& [other, process] : processes_) {
        if (process.host == host && process.state == Process::State::kWaiting) Arrive(other);
      }
    } else if (choice == 2) {
      guilty_.insert(host);
      KillHost(host);
    } else if (choice == 3) {
      TellFrom(host, event::HostPreempted{host});
    } else if (choice == 4) {
      std::erase_if(listed_, [&](const HostSlots& it) { return it.name == host; });
      Tell(event::Discovered{listed_});
    } else if (choice <= 6 || std::exchange(has_firewall_, true)) {
      AddHost();
      Tell(event::Discovered{listed_});
    } else {  // A firewall goes up, and resets the connections that the host has.
      guilty_.insert(host);
      (choice == 7 ? machine.blocks_inbound : machine.blocks_outbound) = true;
      const std::string peer =
          machine.generation->hosts[host == machine.generation->hosts[0].name].name;
      End(host, machine.newest_generation, {Kind::kAgentDied, {{peer}}, "", host});
    }
  }

  void KillHost(const std::string& host) {
    machines_[host].dead = true;
    StopAgent(host, /*in_good_order=*/false);
    LoseSupervisor(host);
  }

  // Invariants. -----------------------------------------------------------------------------------

  bool NamesCulprit(const Failure& cause) const {
    return culprit_ && !cause.suspects.empty() && cause.suspects[0].host == culprit_->host &&
           cause.suspects[0].rank == culprit_->rank;
  }

  void CheckDismissal(const action::End& end) {
    const bool evicts = end.cause.kind == Kind::kHostFailsRepeatedly;
    history_.evictions += evicts;
    for (const int64_t id : end.workers) {
      if (policy_.workers().at(id).role != Worker::Role::kDismissed) continue;
      if (kind_ == JobKind::kOffered) {
        Require(crashed_.contains(id), absl::StrCat("healthy worker ", id, " is dismissed"));
      } else if (evicts && failed_with_two_hosts_) {
        guilty_.insert(HostOf(id));  // Nothing tells the two ends of the only connection apart.
      } else {
        Require(guilty_.contains(HostOf(id)), "healthy host " + HostOf(id) + " is evicted");
      }
    }
  }

  void CheckEnd() {
    history_.exit_code = policy_.exit_code().value_or(-1);
    Log(policy_.incident().Report());
    Require(history_.exit_code == expected_exit_code_,
            absl::StrCat("the exit code is ", history_.exit_code));
    for (const auto& [host, machine] : machines_) Require(!machine.open, host + " is left open");
    for (const auto& [id, process] : processes_) {
      Require(process.state == Process::State::kEnded, "a worker outlives the job");
    }
    if (history_.exit_code == 0)
      Require(last_generation_ > 0, "the job succeeds before it is done");
    if (history_.exit_code != kJobFailed) return;
    const std::vector<Failure> causes = policy_.incident().Conclude().causes;
    Require(!causes.empty(), "the report has no cause");
    for (const Failure& cause : causes) {
      Require(NamesCulprit(cause), "the report names a consequence: " + Describe(cause));
    }
  }

  const JobKind kind_;
  std::mt19937 random_;
  Millis now_ = 0;
  std::multimap<Millis, std::function<void()>> events_;
  std::map<std::string, Millis> routes_;  // When the last message on each arrives.
  std::string log_;
  JobHistory history_;

  HostList listed_;
  std::map<std::string, Machine> machines_;
  std::map<int64_t, Process> processes_;
  std::vector<std::string> host_of_agent_;
  int offers_on_their_way_ = 0;

  const PolicyOptions options_;
  JobPolicy policy_{options_, Now()};
  rv::Job job_{RendezvousPolicy(options_, {}), "nonce"};

  int64_t last_generation_ = 0;  // The one in which training is done.
  int expected_exit_code_ = 0;
  std::optional<Suspect> culprit_;  // Of a static job.
  bool stopping_ = false;           // The generation ends for a reason other than the culprit.
  bool has_firewall_ = false, failed_with_two_hosts_ = false;
  std::set<std::string> guilty_;
  std::set<int64_t> crashed_, started_;
};

}  // namespace

JobHistory SimulateJob(JobKind kind, unsigned seed) { return Simulation(kind, seed).Run(); }

}  // namespace hvd::launcher
