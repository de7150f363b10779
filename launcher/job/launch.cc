// hvdrun's driver of the policy: it turns what supervisors, the rendezvous, the discovery script
// and signals report into events, and carries out the policy's actions.
#include "launcher/job/launch.h"

#include <random>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "launcher/job/console.h"
#include "launcher/job/discovery.h"
#include "launcher/job/fleet.h"
#include "launcher/job/keyboard.h"
#include "launcher/job/outcome.h"
#include "launcher/job/policy.h"
#include "launcher/system/environment.h"
#include "launcher/system/frames.h"

namespace hvd::launcher {
namespace {

constexpr int kTickMs = 250;
// A wrapper such as `timeout` passes on a signal that the terminal has sent to hvdrun too.
constexpr auto kEchoTime = std::chrono::milliseconds(100);

PolicyOptions PolicyOptionsOf(const Options& options, double time_scale, const Attempt& attempt) {
  using Source = PolicyOptions::Source;
  PolicyOptions result{
      .source = options.discovery_script.empty() ? Source::kList : Source::kDiscovery,
      .hosts = options.hosts,
      .elastic = options.elastic,
      // Hosts may have gone since the first start.
      .size = attempt.number == 0 ? options.size : options.min_size,
      .min_size = options.min_size,
      .max_size = options.max_size,
      .reset_limit = options.reset_limit,
      .max_restarts = attempt.restarts_left,
      .spares = attempt.restarts_left > 0 ? options.spares : 0,
      .elastic_timeout = options.elastic_timeout,
      .time_scale = time_scale,
      .seed = std::random_device()()};
  if (options.cooldown) result.backoff = {options.cooldown->shortest, options.cooldown->longest};
  return result;
}

class Launcher {
 public:
  Launcher(const Options& options, double time_scale, const Attempt& attempt, Console& console)
      : options_(options),
        attempt_(attempt),
        policy_options_(PolicyOptionsOf(options, time_scale, attempt)),
        console_(console) {}

  int restarts_left() const { return signalled_at_ ? 0 : policy_.restarts_left(); }

  int Run(wire::JobOutcome& outcome) {
    if (const absl::Status made = console_.MakeOutputFolder(); !made.ok()) Fail(made);
    std::optional<int> exit_code = Step();
    for (; !exit_code; exit_code = Step()) loop_.RunOnce(kTickMs);
    loop_.RunOnce(0);  // The agents' last words may still be on their way to the incident.
    for (const auto& [id, worker] : policy_.workers()) {
      if (worker.started) console_.Flush(id, worker.rank);
    }
    outcome = OutcomeOf(*exit_code, policy_.incident());
    if (*exit_code == kJobFailed) console_.Say("the job failed: " + outcome.report());
    if (*exit_code == 0 && options_.environment.contains("HVD_STATE_DIR") &&
        !policy_.program_is_elastic()) {
      console_.Say(
          "warning: the state folder was not used, since the program has no function under "
          "hvd.elastic.run");
    }
    if (!last_line_.empty()) console_.Say(last_line_);
    if (*exit_code == 0 && !formed_ && !Lookup(options_.environment, "HVD_TORCH_BACKEND").empty()) {
      console_.Say(
          "warning: no rank has joined the job, so --torch-backend hvd has had no effect on the "
          "ranks "
          "themselves. If they make process groups, install hvd in their Python's site-packages");
    }
    return *exit_code;
  }

 private:
  std::optional<int> Step() {
    const Clock::time_point now = Clock::now();
    if (!options_.discovery_script.empty() && policy_.takes_hosts()) {
      if (auto found = discovery_.Poll(now)) Tell(event::Discovered{*std::move(found)});
    }
    if (console_.abandoned()) Tell(event::OutputClosed{});
    fleet_.Poll(now);
    policy_.Advance(now, [this](const Action& action) { Perform(action); });
    ShareInput();
    return policy_.exit_code();
  }

  void ShareInput() {
    keyboard_.Poll([this](int64_t id) {
      return !policy_.workers().contains(id) || policy_.workers().at(id).exited;
    });
    console_.GiveInputTo(keyboard_.holder());
    const std::optional<int64_t> before = std::exchange(debugged_, keyboard_.debugged());
    if (debugged_ == before) return;
    wire::Order order;
    order.set_debugging(debugged_.has_value());
    fleet_.Broadcast(order);
    if (!debugged_) return;
    const Worker& worker = policy_.workers().at(*debugged_);
    console_.Say(Describe(Suspect{worker.slot.host, worker.rank}) + " is at a breakpoint");
  }

  void SendInput(const wire::Order::Input& input) {
    const int64_t id = input.reader().worker();
    const Worker& worker = policy_.workers().at(id);
    if (!input.text().empty()) console_.Echo(id, worker.rank, input.text());
    wire::Order order;
    *order.mutable_input() = input;
    fleet_.Send(worker.slot.host, order);
  }

  void Perform(const Action& action) {
    std::visit(
        rendezvous::Cases{
            [&](const action::Serve&) {
              const absl::Status served = fleet_.Serve(
                  policy_.workers(), RendezvousPolicy(policy_options_, options_.environment));
              if (!served.ok()) Fail(served);
            },
            [&](const action::OpenHost& it) { fleet_.Open(it.host); },
            [&](const action::CloseHost& it) { fleet_.Close(it.host); },
            [&](const action::StartWorkers& it) {
              fleet_.Start(it.workers, policy_.workers(), console_.Terminals());
            },
            [&](const action::Say& it) {
              it.verbose_only ? console_.Trace(it.message) : console_.Say(it.message);
            },
            [&](const action::Edit& it) { fleet_.Edit(it); },
            [&](const action::SeatSpares& it) { fleet_.Seat(it.workers, policy_.workers()); },
            [&](const action::StopWorkers& it) { fleet_.Kill(it.workers, policy_.workers()); },
            // hvdrun picks its hosts itself.
            [](const action::Want&) {}},
        action);
  }

  void OnSignal(int number) {
    if (number == SIGCHLD) return;
    wire::Order order;
    if (number == SIGWINCH) {
      *order.mutable_resize() = console_.Terminals().window();
      return fleet_.Broadcast(order);
    }
    if (IsForPrograms(number)) {
      order.set_signal(number);
      return fleet_.Broadcast(order);
    }
    console_.Hurry();
    const Clock::time_point now = Clock::now();
    const std::optional<Clock::time_point> first = signalled_at_;
    if (first && now < *first + kEchoTime) return;
    signalled_at_ = first.value_or(now);
    const bool insists = first && number == SIGINT;
    if (insists) console_.Say("killing the ranks");
    fleet_.Interrupt(insists ? SIGKILL : number);
    Tell(event::Signalled{number});
  }

  void OnOutput(const wire::Event::Output& output) {
    if (output.worker() == kAgentWorker) return console_.Print(true, output.text());
    if (output.stream() == wire::Event::Output::RESULT) return KeepResult(output);
    console_.Relay(output.worker(), policy_.workers().at(output.worker()).rank,
                   output.stream() == wire::Event::Output::STDERR, output.text());
  }

  // In the exchange file, each piece of a result follows a line with its worker and its length.
  void KeepResult(const wire::Event::Output& piece) {
    if (!WriteAll(options_.exchange_fd.value_or(-1),
                  absl::StrCat(piece.worker(), " ", piece.text().size(), "\n", piece.text()))) {
      Fail(SystemError("can't keep the ranks' results"));
    }
  }

  void OnNote(const wire::Note& note) {
    const int64_t id = note.worker();
    if (!policy_.workers().contains(id)) return;
    int number = 0;
    switch (note.kind()) {
      case wire::Note::HOLDS_STATE:
        return Tell(event::HoldsState{id});
      case wire::Note::SPARE_READY:
        return Tell(event::StandsBy{id});
      case wire::Note::RAISED:
        return Tell(event::Raised{id, note.text()});
      case wire::Note::SLOW_RANK:
      case wire::Note::SLOW_HOST:
        return Tell(event::Slow{id, note.kind() == wire::Note::SLOW_HOST,
                                absl::SimpleAtoi(note.text(), &number) ? number : 0});
      default:
        last_line_ = note.text();
    }
  }

  void OnEvent(Event event) {
    if (auto* exited = std::get_if<event::Exited>(&event)) {
      console_.Flush(exited->worker, policy_.workers().at(exited->worker).rank);
      exited->last_lines = console_.LastLines(exited->worker);
    }
    const auto* news = std::get_if<rendezvous::News>(&event);
    if (const auto* formed = std::get_if<rendezvous::Formed>(news)) {
      description_ = fleet_.Describe(*formed->generation);
      formed_ = true;
    }
    if (debugged_ && std::get_if<rendezvous::Overdue>(news)) return;
    Tell(std::move(event));
  }

  void Tell(Event event) { policy_.Handle(std::move(event), Clock::now()); }
  void Fail(const absl::Status& why) { Tell(event::DriverFailed{std::string(why.message())}); }

  const Options& options_;
  const Attempt attempt_;
  const PolicyOptions policy_options_;
  JobPolicy policy_{policy_options_, Clock::now()};
  Console& console_;
  Discovery discovery_{options_, policy_options_.time_scale};
  EventLoop loop_;
  const Fd signals_ = CatchSignals();
  const EventLoop::Watch signal_watch_{loop_, signals_.get(), [this] {
                                         while (const int it = NextSignal(signals_)) OnSignal(it);
                                       }};
  Fleet fleet_{loop_,
               options_,
               attempt_,
               {.on_event = [this](Event event) { OnEvent(std::move(event)); },
                .on_output = [this](const wire::Event::Output& output) { OnOutput(output); },
                .on_request = [this](const wire::Event::Request& it) { keyboard_.Handle(it); },
                .on_note = [this](const wire::Note& note) { OnNote(note); }}};
  Keyboard keyboard_{loop_, [this](const wire::Order::Input& input) { SendInput(input); }};
  std::optional<int64_t> debugged_;
  std::optional<Clock::time_point> signalled_at_;
  bool formed_ = false;
  std::string last_line_;
  wire::StatusAnswer description_ = fleet_.Describe({});
  StatusSocket status_{loop_, [this] { return description_; }};
};

}  // namespace

int Launch(const Options& options, double time_scale, wire::JobOutcome& outcome) {
  Console console(options);
  for (const std::string& note : options.notes) console.Say(note);
  for (Attempt attempt{0, options.max_restarts};;) {
    Launcher launcher(options, time_scale, attempt, console);
    const int exit_code = launcher.Run(outcome);
    if (exit_code != kJobFailed || launcher.restarts_left() == 0) return exit_code;
    attempt = {attempt.number + 1, launcher.restarts_left() - 1};
    console.Say(absl::StrCat("starting all ranks again (restart ",
                             options.max_restarts - attempt.restarts_left, " of ",
                             options.max_restarts, ")"));
    console.ForgetWorkers();
  }
}

}  // namespace hvd::launcher
