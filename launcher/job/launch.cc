// Decides what each exit, failure and change of hosts means for the job.
#include "launcher/job/launch.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "launcher/job/console.h"
#include "launcher/job/discovery.h"
#include "launcher/job/fleet.h"
#include "launcher/job/incident.h"
#include "launcher/system/frames.h"

namespace hvd::launcher {
namespace {

using rendezvous::Actions;
using rendezvous::Job;

constexpr int kTickMs = 250;
constexpr int kFailed = 1;
// After a failure, survivors get this long to handle their errors before SIGTERM. Ranks that have
// not met have no such error coming, but may be about to print the same one as the first.
constexpr auto kSurvivorGrace = std::chrono::seconds(5);
constexpr auto kStartupGrace = std::chrono::seconds(1);
// From the rendezvous's loss of a worker until its supervisor should have reported its exit.
constexpr auto kExitGrace = std::chrono::seconds(5);

class Launcher {
 public:
  explicit Launcher(const Options& options) : options_(options), hosts_(options.hosts) {}

  int Run() {
    for (const std::string& note : options_.notes) console_.Say(note);
    if (const absl::Status made = console_.MakeOutputFolder(); !made.ok()) Fail(made);
    for (Step(); !(phase_ == Phase::kStopping && fleet_.empty()) && !forced_; Step()) {
      loop_.RunOnce(kTickMs);
    }
    loop_.RunOnce(0);  // The last news.
    for (const auto& [id, worker] : roster_.workers()) {
      if (worker.started) console_.Flush(id, worker.rank);
    }
    if (exit_code_ == kFailed) console_.Say(incident_.Report());
    return exit_code_;
  }

 private:
  enum class Phase : uint8_t {
    kGathering,  // There are not yet enough slots.
    kRunning,
    kFinishing,  // A worker has succeeded, so there will be no further generation.
    kFailing,    // Survivors have until `deadline_`.
    kStopping,
  };
  struct Loss {
    Clock::time_point due;
    std::string cause;
  };

  void Step() {
    const Clock::time_point now = Clock::now();
    if (phase_ <= Phase::kRunning && !options_.discovery_script.empty()) Discover(now);
    if (phase_ == Phase::kGathering) Gather(now);
    if (phase_ == Phase::kRunning && options_.elastic) Refit(now);
    SettleLosses(now);
    if (console_.abandoned()) Stop(128 + SIGPIPE);
    fleet_.Update(now);
    if (phase_ == Phase::kRunning && options_.elastic) CheckViable();
    const bool awaited = std::ranges::any_of(roster_.workers(), [](const auto& entry) {
      const Worker& it = entry.second;
      return it.started && !it.exited && it.role != Worker::Role::kDismissed &&
             (it.member || it.active());
    });
    if (phase_ == Phase::kFinishing && !awaited) Stop(unrecovered_ ? kFailed : 0);
    if (phase_ == Phase::kFailing && (!awaited || now >= deadline_)) Stop(kFailed);
  }

  void SettleLosses(Clock::time_point due_by) {
    for (const auto& [id, loss] : losses_) {
      if (!roster_.workers().contains(id)) continue;
      const Worker& worker = roster_.workers().at(id);
      if (due_by < loss.due || worker.exited || worker.role == Worker::Role::kDismissed) continue;
      // The rendezvous does not know the ranks' names.
      const std::string cause = absl::StartsWith(loss.cause, "a worker ")
                                    ? Name(id) + loss.cause.substr(std::strlen("a worker"))
                                    : loss.cause;
      incident_.AddCause(cause);
      LoseHost(worker.host, cause);
    }
    std::erase_if(losses_, [&](const auto& entry) { return due_by >= entry.second.due; });
  }

  void Discover(Clock::time_point now) {
    auto found = discovery_.Poll(now);
    if (!found) return;
    // A pipeline whose first command fails prints nothing and succeeds. To obey would end the job.
    if (phase_ == Phase::kRunning && found->ok() && (*found)->empty()) {
      *found = absl::UnavailableError("the discovery script lists no hosts");
    }
    if (found->ok()) {
      hosts_ = **found;
    } else if (!discovery_status_) {
      Fail(found->status());
    } else if (found->status() != *discovery_status_) {
      console_.Say(absl::StrCat(found->status().message(), "; keeping the present hosts"));
    }
    if (!discovery_status_ && found->ok() && CountSlots(hosts_) < options_.size) {
      console_.Say(absl::StrCat("waiting for ", options_.size, " slots"));
    }
    discovery_status_ = found->status();
  }

  void Gather(Clock::time_point now) {
    if (CountSlots(hosts_) < options_.size) {
      if (now < deadline_) return;
      return Fail(absl::DeadlineExceededError(
          absl::StrCat("only ", CountSlots(hosts_), " of the ", options_.size,
                       " slots needed were found within the elastic timeout")));
    }
    WorkerIds first;
    for (const WorkerIds& batch : roster_.Fit(hosts_, {}, now).added) {
      first.insert(first.end(), batch.begin(), batch.end());
    }
    if (const absl::Status served = fleet_.Serve(); !served.ok()) return Fail(served);
    fleet_.Edit([&](Job& job, Actions&) { job.Find("").Add(first); });
    phase_ = Phase::kRunning;
  }

  void Refit(Clock::time_point now) {
    const Roster::Change change = roster_.Fit(hosts_, fleet_.Stopping(), now);
    for (const WorkerIds& batch : change.added) {
      console_.Trace(absl::StrCat("adding ", batch.size(), " workers on host ",
                                  roster_.workers()[batch.front()].host));
      fleet_.Edit([&](Job& job, Actions&) { job.Find("").Add(batch); });
    }
    for (const int64_t id : change.retired) console_.Trace("retiring " + Name(id));
    if (change.retired.empty()) return;
    fleet_.Edit([&](Job& job, Actions& out) { job.Find("").Retire(change.retired, out); });
  }

  // Fails at once where waiting for the elastic timeout could not help.
  void CheckViable() {
    const int active = roster_.CountActive();
    const bool more_may_come =
        !options_.discovery_script.empty() || (options_.cooldown && active > 0);
    const bool all_failed = std::ranges::all_of(roster_.workers(), [](const auto& entry) {
      return entry.second.role == Worker::Role::kDismissed;
    });
    const bool was_short = std::exchange(short_of_workers_, active < options_.min_size);
    if (!short_of_workers_) return;
    const std::string shortage =
        absl::StrCat(active, active == 1 ? " worker is" : " workers are", " left, of the ",
                     options_.min_size, " that the job needs");
    if (all_failed || !more_may_come) return Fail(absl::AbortedError(shortage));
    if (was_short) return;
    console_.Say(absl::StrCat(shortage, "; waiting up to ", options_.elastic_timeout.count(),
                              " s for more"));
  }

  void OnSignal(int number) {
    if (number == SIGCHLD) return;
    console_.Hurry();
    forced_ = std::exchange(interrupted_, true) && number == SIGINT;
    if (phase_ != Phase::kStopping) {
      console_.Say(absl::StrCat("stopping the job on SIG", sigabbrev_np(number)));
    }
    Stop(phase_ == Phase::kFailing ? kFailed : 128 + number);
  }

  void OnEvent(const std::string& host, const wire::Event& event) {
    if (event.has_output()) {
      const wire::Event::Output& output = event.output();
      if (output.worker() == kAgentWorker) return console_.Print(true, output.text());
      if (output.stream() == wire::Event::Output::RESULT) return KeepResult(output);
      console_.Relay(output.worker(), roster_.workers().at(output.worker()).rank,
                     output.stream() == wire::Event::Output::STDERR, output.text());
    } else if (event.has_exit()) {
      OnExit(event.exit().worker(), event.exit().wait_status());
    } else if (event.has_ready()) {
      console_.Trace("host " + host + " is ready");
    } else if (event.has_leaving() && options_.elastic) {
      console_.Say("host " + host + " got SIGTERM, and leaves at the next commit");
      incident_.AddCause("host " + host + " got SIGTERM");
      roster_.Leave(host);
    } else if (phase_ != Phase::kStopping) {
      const std::string cause =
          absl::StrCat("host ", host, ": ", event.has_leaving() ? "it got SIGTERM" : "",
                       event.fatal(), event.agent_gone());
      incident_.AddCause(cause);
      if (!event.has_agent_gone() || options_.elastic) return LoseHost(host, cause);
      End(roster_.On(host), cause, /*failed=*/true);
      BeginFailing();
    }
  }

  // Each piece follows a line with its worker and its length.
  void KeepResult(const wire::Event::Output& piece) {
    if (!WriteAll(options_.exchange_fd.value_or(-1),
                  absl::StrCat(piece.worker(), " ", piece.text().size(), "\n", piece.text()))) {
      Fail(SystemError("can't keep the ranks' results"));
    }
  }

  void OnExit(int64_t id, int wait_status) {
    Worker& worker = roster_.workers().at(id);
    const std::string how = Name(id) + " " + DescribeExit(wait_status);
    console_.Flush(id, worker.rank);
    console_.Trace(how);
    const bool matters = phase_ != Phase::kStopping && worker.role != Worker::Role::kDismissed;
    if (matters && wait_status != 0 && worker.active()) {
      incident_.AddExit(worker.rank, how, console_.LastLines(id));
      if (options_.elastic && phase_ == Phase::kRunning) {
        unrecovered_ |= worker.member;
        LoseHost(worker.host, how);
      } else {
        End({id}, how, /*failed=*/true);
        BeginFailing();
      }
    } else if (matters) {
      if (worker.active()) incident_.AddCleanExit(worker.rank, how, console_.LastLines(id));
      if (worker.active() && phase_ == Phase::kRunning) Finish(how);
      End({id}, how, /*failed=*/wait_status != 0);
    } else if (worker.active()) {
      incident_.AddStopped(worker.rank, console_.LastLines(id));
    }
    worker.exited = true;
  }

  void OnNews(const rendezvous::News& news) {
    std::visit(rendezvous::Cases{
                   [&](const rendezvous::Formed& formed) { OnGeneration(*formed.generation); },
                   [&](const rendezvous::Failed& failed) {
                     if (phase_ != Phase::kStopping) incident_.AddFailure(failed.cause);
                   },
                   [&](const rendezvous::HostDetails& it) {
                     if (it.generation < generation_) return;
                     incident_.AddDetails(it.host, it.details);
                     incident_.AddShutdown(it.shutdown);
                   },
                   [&](const rendezvous::Returned& it) {
                     incident_.AddReturn(roster_.workers().at(it.worker).rank);
                   },
                   [&](const rendezvous::Overdue& overdue) { Remind(overdue); },
                   [&](const rendezvous::WorkerLost& lost) {
                     losses_.try_emplace(lost.worker, Loss{Clock::now() + kExitGrace, lost.cause});
                   },
                   [&](const rendezvous::Abandoned& abandoned) {
                     if (phase_ == Phase::kRunning) Fail(absl::AbortedError(abandoned.cause));
                   }},
               news);
  }

  void Remind(const rendezvous::Overdue& overdue) {
    if (phase_ > Phase::kFinishing) return;
    const size_t more = overdue.workers.size() - 1;
    console_.Say(absl::StrCat("warning: the others have waited ",
                              overdue.waited / std::chrono::seconds(1), " s in init() for ",
                              Name(overdue.workers[0]),
                              more > 0 ? absl::StrCat(" and ", more, " more") : ""));
  }

  void OnGeneration(const Generation& generation) {
    // The job goes on without them, and may be done before their exits are due.
    if (options_.elastic) SettleLosses(Clock::time_point::max());
    roster_.Assign(generation);
    generation_ = generation.number;
    description_ = fleet_.Describe(generation);
    if (generation_ == 1 || phase_ != Phase::kRunning) return;
    incident_ = {};
    unrecovered_ = false;
    if (!options_.elastic) return;
    size_t size = 0;
    for (const Host& host : generation.hosts) size += host.ranks.size();
    console_.Say(absl::StrCat("the job goes on with ", size, size == 1 ? " rank" : " ranks"));
  }

  void Finish(const std::string& how) {
    phase_ = Phase::kFinishing;
    if (!options_.elastic) return;
    WorkerIds latecomers;
    for (auto& [id, worker] : roster_.workers()) {
      if (!worker.active() || worker.member || generation_ == 0) continue;
      worker.role = Worker::Role::kRetiring;
      latecomers.push_back(id);
    }
    fleet_.Edit([&](Job& job, Actions& out) {
      job.Find("").Retire(latecomers, out);
      job.Find("").Abandon(absl::AbortedError("the job is over: " + how), out);
    });
  }

  // One failed worker takes its whole host out, since the host may well be the reason.
  void LoseHost(const std::string& host, const std::string& cause) {
    const bool needed = std::ranges::any_of(
        roster_.On(host), [&](int64_t id) { return roster_.workers()[id].active(); });
    End(roster_.Blacklist(host, Clock::now()), cause, /*failed=*/true);
    if (options_.elastic && phase_ == Phase::kRunning) {
      console_.Say(absl::StrCat(cause, "; blacklisting host ", host));
    } else if (needed) {
      BeginFailing();
    }
  }

  void End(const WorkerIds& ids, const std::string& cause, bool failed) {
    fleet_.Edit([&](Job& job, Actions& out) { job.End(ids, cause, failed, out); });
  }

  void Fail(const absl::Status& reason) {
    incident_.AddCause(std::string(reason.message()));
    fleet_.Edit([&](Job& job, Actions& out) { job.Find("").Abandon(reason, out); });
    BeginFailing();
  }

  void BeginFailing() {
    if (phase_ >= Phase::kFailing) return;
    phase_ = Phase::kFailing;
    deadline_ = Clock::now() + (generation_ > 0 ? kSurvivorGrace : kStartupGrace);
    const auto started = [](const auto& entry) { return entry.second.started; };
    if (std::ranges::none_of(roster_.workers(), started)) Stop(kFailed);
  }

  void Stop(int exit_code) {
    if (std::exchange(phase_, Phase::kStopping) == Phase::kStopping) return;
    exit_code_ = exit_code;
    fleet_.StopAll();
  }

  std::string Name(int64_t id) {
    const Worker& worker = roster_.workers().at(id);
    return absl::StrCat("rank ", worker.rank, " on host ", worker.host);
  }

  const Options& options_;
  HostList hosts_;
  Phase phase_ = Phase::kGathering;
  Clock::time_point deadline_ = Clock::now() + options_.elastic_timeout;
  int exit_code_ = 0;
  int64_t generation_ = 0;
  bool interrupted_ = false;
  bool forced_ = false;
  bool unrecovered_ = false;  // A rank has failed since the last generation formed.
  bool short_of_workers_ = false;
  std::map<int64_t, Loss> losses_;
  std::optional<absl::Status> discovery_status_;
  Incident incident_;
  Console console_{options_};
  Discovery discovery_{options_};
  Roster roster_{options_.max_size, options_.cooldown, std::random_device()()};
  EventLoop loop_;
  const Fd signals_ = CatchSignals();
  const EventLoop::Watch signal_watch_{loop_, signals_.get(), [this] {
                                         while (const int it = NextSignal(signals_)) OnSignal(it);
                                       }};
  Fleet fleet_{loop_,
               options_,
               roster_,
               {.on_event = [this](const auto& host, const auto& event) { OnEvent(host, event); },
                .on_news = [this](const auto& news) { OnNews(news); }}};
  wire::StatusAnswer description_ = fleet_.Describe({});
  StatusSocket status_{loop_, [this] { return description_; }};
};

}  // namespace

int Launch(const Options& options) { return Launcher(options).Run(); }

}  // namespace hvd::launcher
