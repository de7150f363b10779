#include "launcher/job/steer.h"

#include <unistd.h>

#include <iostream>
#include <random>

#include "launcher/job/outcome.h"
#include "launcher/job/policy.h"
#include "launcher/system/child.h"
#include "launcher/system/environment.h"
#include "platform/event_loop.h"
#include "platform/status_macros.h"
#include "rendezvous/server.h"

namespace hvd::launcher {
namespace {

constexpr int kTickMs = 100;

Slot Decode(const wire::Slot& slot) {
  return {slot.host(), {slot.gpus().begin(), slot.gpus().end()}};
}

void Append(int64_t worker, const Variables& variables, wire::Placements& out) {
  wire::Placements::Placement& placement = *out.add_placements();
  placement.set_worker(static_cast<int32_t>(worker));
  placement.mutable_variables()->insert(variables.begin(), variables.end());
}

Clock::duration FromSeconds(double seconds) {
  return Scaled(std::chrono::seconds(1), std::clamp(seconds, 0.0, 1e9));
}

// The policy's driver for a job whose slots are offered. Such a job has no supervisors, so a host
// is ready as soon as it is opened, and closed as soon as the caller is told to stop its workers.
class Steering {
 public:
  absl::Status Run() {
    while (input_watch_ && status_.ok()) {
      loop_.RunOnce(kTickMs);
      if (!policy_) continue;
      policy_->Advance(Clock::now(), [this](const Action& action) { Perform(action); });
      if (const std::optional<int> exit_code = policy_->exit_code()) {
        wire::DriverOrder order;
        *order.mutable_outcome() = OutcomeOf(*exit_code, policy_->incident());
        Send(order);
        break;
      }
    }
    return status_;
  }

 private:
  void ReadInput() {
    if (!ReadSome(input_, unread_)) input_watch_.reset();
    for (size_t end = 0; status_.ok() && (end = unread_.find('\n')) != unread_.npos;) {
      status_ = Obey(unread_.substr(0, end));
      unread_.erase(0, end + 1);
    }
  }

  absl::Status Obey(const std::string& line) {
    wire::DriverEvent event;
    HVD_RETURN_IF_ERROR(ParseJson(line, event));
    if (event.has_setup() == (policy_ != nullptr)) {
      return absl::InvalidArgumentError("the setup must come first, and once");
    }
    if (event.has_setup()) return SetUp(event.setup());
    if (event.has_offered()) {
      event::Offered offered;
      for (const wire::Slot& slot : event.offered().slots()) offered.slots.push_back(Decode(slot));
      Tell(std::move(offered));
      return absl::OkStatus();
    }
    const int64_t worker = event.has_returned()   ? event.returned()
                           : event.has_withdrew() ? event.withdrew()
                                                  : event.died();
    if (!policy_->workers().contains(worker)) return absl::InvalidArgumentError("no such worker");
    if (event.has_withdrew()) {
      Tell(event::Withdrew{worker});
    } else {
      Tell(event::Exited{worker, event.has_returned() ? 0 : Failure::kUnknownStatus});
    }
    return absl::OkStatus();
  }

  absl::Status SetUp(const wire::DriverEvent::Setup& setup) {
    const Variables environment = OwnEnvironment();
    PolicyOptions options{.source = PolicyOptions::Source::kOffers,
                          .elastic = true,
                          .size = setup.min_size(),
                          .min_size = setup.min_size(),
                          .max_size = setup.has_max_size() ? setup.max_size() : kMaxRanks,
                          .elastic_timeout = FromSeconds(setup.elastic_timeout()),
                          .seed = std::random_device()()};
    if (setup.has_reset_limit()) options.reset_limit = setup.reset_limit();
    options.backoff = {FromSeconds(setup.cooldown()), FromSeconds(setup.cooldown())};
    HVD_ASSIGN_OR_RETURN(options.time_scale, TimeScale(environment));
    job_ = setup.job();
    const auto on_news = [this](rendezvous::News news) {
      loop_.Post([this, news = std::move(news)] { Tell(news); });
    };
    HVD_ASSIGN_OR_RETURN(
        server_, RendezvousServer::Start(
                     setup.listen_on(), 0,
                     {job_, setup.token(), RendezvousPolicy(options, environment), on_news}));
    policy_ = std::make_unique<JobPolicy>(options, Clock::now());
    wire::DriverOrder order;
    order.set_port(server_->port());
    Send(order);
    return absl::OkStatus();
  }

  void Perform(const Action& action) {
    wire::DriverOrder order;
    std::visit(rendezvous::Cases{
                   [](const action::Serve&) {}, [](const action::SeatSpares&) {},
                   [&](const action::OpenHost& it) { Tell(event::HostReady{it.host}); },
                   [&](const action::CloseHost& it) {
                     for (const auto& [id, worker] : policy_->workers()) {
                       if (worker.slot.host != it.host || !worker.started || worker.exited)
                         continue;
                       order.mutable_stop()->add_workers(static_cast<int32_t>(id));
                     }
                     Tell(event::HostClosed{it.host});
                   },
                   [&](const action::StartWorkers& it) {
                     for (const int64_t id : it.workers) {
                       Append(id, policy_->workers().at(id).placement, *order.mutable_start());
                     }
                   },
                   [&](const action::StopWorkers& it) {
                     order.mutable_stop()->mutable_workers()->Add(it.workers.begin(),
                                                                  it.workers.end());
                   },
                   [&](const action::Want& it) { order.set_wanted(it.count); },
                   [&](const action::Say& it) {
                     if (!it.verbose_only) order.set_say(it.message);
                   },
                   [&](const action::Edit& it) {
                     server_->Edit(job_, [&](auto& job, auto& out) { Apply(it, job, out); });
                   }},
               action);
    if (order.kind_case() != wire::DriverOrder::KIND_NOT_SET) Send(order);
  }

  void Tell(Event event) { policy_->Handle(std::move(event), Clock::now()); }

  void Send(const wire::DriverOrder& order) {
    if (!WriteJsonLine(STDOUT_FILENO, order)) input_watch_.reset();
  }

  EventLoop loop_;
  const Fd input_{dup(STDIN_FILENO)};
  std::optional<EventLoop::Watch> input_watch_{std::in_place, loop_, input_.get(),
                                               [this] { ReadInput(); }};
  std::string unread_;
  absl::Status status_;
  std::string job_;
  std::unique_ptr<JobPolicy> policy_;
  std::unique_ptr<RendezvousServer> server_;
};

}  // namespace

absl::Status PlaceForDriver() {
  std::string line;
  std::getline(std::cin, line);
  wire::Slots given;
  HVD_RETURN_IF_ERROR(ParseJson(line, given));
  std::map<int64_t, Slot> slots;
  for (const wire::Slot& slot : given.slots()) slots[slot.worker()] = Decode(slot);
  wire::Placements answer;
  for (const auto& [worker, placement] : Place(slots)) Append(worker, placement.variables, answer);
  return WriteJsonLine(STDOUT_FILENO, answer) ? absl::OkStatus() : SystemError("can't answer");
}

absl::Status SteerForDriver() {
  setsid();  // A Ctrl-C at the terminal is for the driver, which then closes the input.
  signal(SIGPIPE, SIG_IGN);
  return Steering().Run();
}

}  // namespace hvd::launcher
