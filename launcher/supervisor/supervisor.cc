#include "launcher/supervisor/supervisor.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <algorithm>

#include "launcher/supervisor/cores.h"
#include "launcher/supervisor/inputs.h"
#include "launcher/supervisor/notes.h"
#include "launcher/supervisor/outputs.h"
#include "launcher/supervisor/torch_store.h"
#include "launcher/system/child.h"
#include "launcher/system/environment.h"
#include "launcher/system/frames.h"
#include "platform/event_loop.h"
#include "platform/local_socket.h"
#include "platform/process.h"
#include "platform/routes.h"
#include "platform/status_macros.h"
#include "platform/tcp.h"

namespace hvd::launcher {
namespace {

// The agent reads how a rank ended from /proc, which works only until the rank is collected.
constexpr auto kCollectionDelay = std::chrono::seconds(1);
// What finished ranks have left running, such as a `tee`, gets this long before SIGTERM.
constexpr auto kLinger = std::chrono::milliseconds(500);
// A supervisor with no workers stops by itself after this long, in case hvdrun can't reach it.
constexpr auto kIdleTimeout = std::chrono::seconds(60);
// An elastic job's agent is replaced, unless it has died this often in a row within kIdleTimeout.
constexpr int kMaxAgentDeaths = 20;
constexpr int kCannotRun = 127;

using Stream = wire::Event::Output::Stream;
constexpr Stream kStdout = wire::Event::Output::STDOUT;
constexpr Stream kStderr = wire::Event::Output::STDERR;

class Supervisor {
 public:
  explicit Supervisor(const Site& site) : site_(site) {}

  void Run() {
    wire::Event event;
    if (!site_.note.empty()) outputs_.Say(kAgentWorker, "hvdrun: " + site_.note);
    if (const absl::Status started = GetReady(event); !started.ok()) {
      event = FatalEvent(Failure::Kind::kSupervisorFailed, started.message());
    }
    Send(event);
    while (true) {
      const Clock::time_point now = Clock::now();
      if (Due(idle_at_, now) && store_.pid() == 0) Stop();
      if (Due(terminate_at_, now)) Terminate();
      if (Due(kill_at_, now)) break;
      if (stopping_ && workers_.empty()) {
        agent_input_.Close();
        store_.Close();
      }
      if ((Due(collect_at_, now) || stopping_) && !Collect() && stopping_) break;
      const Clock::time_point next = std::min({idle_at_, terminate_at_, kill_at_, collect_at_});
      loop_.RunOnce(
          next == kNever
              ? -1
              : static_cast<int>(std::chrono::ceil<std::chrono::milliseconds>(next - now).count()));
    }
    KillDescendants();
    outputs_.Drain();
  }

 private:
  static constexpr Clock::time_point kNever = Clock::time_point::max();

  static bool Due(Clock::time_point& timer, Clock::time_point now) {
    return now >= timer && std::exchange(timer, kNever) != kNever;
  }

  absl::Status GetReady(wire::Event& ready) {
    const bool is_remote = site_.setup.port() != 0;
    const std::string route = is_remote ? site_.route : site_.setup.addresses(0);
    ready.set_ready(site_.route);
    ready.set_address(site_.own_address.empty() ? AddressTowards(route).value_or(route)
                                                : site_.own_address);
    if (site_.setup.serves_store()) {
      HVD_ASSIGN_OR_RETURN(const int port, store_.Listen(is_remote ? ready.address() : route));
      ready.set_store_port(port);
    }
    HVD_RETURN_IF_ERROR(inputs_.ListenForDebuggers(debugger_socket_));
    HVD_RETURN_IF_ERROR(notes_.Listen(note_socket_));
    return StartAgent();
  }

  absl::Status StartAgent() {
    if (!listener_.valid()) {
      HVD_ASSIGN_OR_RETURN(listener_,
                           ListenLocal(AgentSocketName(site_.setup.job(), site_.setup.host())));
    }
    std::string path = Lookup(site_.environment, "HVD_AGENT");
    if (path.empty()) path = FolderOf(reinterpret_cast<const void*>(&Supervise)) + "/hvd-agent";
    HVD_ASSIGN_OR_RETURN(Pipe input, MakePipe());
    fcntl(input.reader.get(), F_SETFL, 0);
    HVD_ASSIGN_OR_RETURN(const Fd log, outputs_.Open(kAgentWorker, kStderr));
    HVD_ASSIGN_OR_RETURN(
        agent_,
        Spawn({.words = {path, "--listen-fd", absl::StrCat(listener_.get()), "--supervised"},
               .environment = site_.environment,
               .stdio = {input.reader.get(), log.get(), log.get()},
               .inherited_fd = listener_.get()}));
    agent_input_ = std::move(input.writer);
    agent_started_ = Clock::now();
    if (debugging_) TellAgentOfDebugging();
    return absl::OkStatus();
  }

  void TellAgentOfDebugging() const { WriteAll(agent_input_.get(), debugging_ ? "1" : "0"); }

  absl::Status StartWorker(const wire::Order::Start& start) {
    Program program{.words = {site_.setup.command().begin(), site_.setup.command().end()},
                    .environment = site_.environment};
    Variables& variables = program.environment;
    for (const std::string& entry : start.environment()) Assign(variables, entry);
    variables["HOROVOD_GLOO_RENDEZVOUS_ADDR"] = start.rendezvous_address();
    const absl::StatusOr<std::string> interface = InterfaceWithAddress(
        site_.own_address.empty() ? AddressTowards(start.rendezvous_address()).value_or("")
                                  : site_.own_address);
    if (interface.ok()) variables.try_emplace("NCCL_SOCKET_IFNAME", *interface);
    if (const int ranks = start.ranks_on_machine(); ranks > 1) {
      variables.try_emplace("OMP_NUM_THREADS", absl::StrCat(std::max(cores_ / ranks, 1)));
    }
    variables["HVD_DEBUGGER"] = absl::StrCat(debugger_socket_, " ", start.worker());
    variables["HVD_SUPERVISOR"] = absl::StrCat(note_socket_, " ", start.worker());
    variables.try_emplace("PYTHONBREAKPOINT", "horovod.common.debugger.set_trace");
    const auto open = [&](Stream stream, bool is_terminal) {
      return outputs_.Open(start.worker(), stream, is_terminal ? &start.window() : nullptr);
    };
    HVD_ASSIGN_OR_RETURN(const Fd out, open(kStdout, start.stdout_is_terminal()));
    HVD_ASSIGN_OR_RETURN(const Fd err, open(kStderr, start.stderr_is_terminal()));
    Fd input;
    Fd result;
    if (site_.setup.has_input()) {
      input = FileInMemory(site_.setup.input());
      if (struct stat file{};
          fstat(input.get(), &file) != 0 || file.st_size != site_.setup.input().size()) {
        return SystemError("can't hold the function and its arguments");
      }
      HVD_ASSIGN_OR_RETURN(result, open(wire::Event::Output::RESULT, false));
      program.inherited_fd = result.get();
      variables["HVD_RESULT_FD"] = absl::StrCat(result.get());
    } else if (start.reads_input()) {
      HVD_ASSIGN_OR_RETURN(input, inputs_.OpenStandardInput(start.worker()));
    }
    program.stdio = {input.get(), out.get(), err.get()};
    HVD_ASSIGN_OR_RETURN(const pid_t pid, Spawn(program));
    workers_[pid] = start.worker();
    idle_at_ = kNever;
    return absl::OkStatus();
  }

  void OnInput() {
    const bool is_open = ReadSome(input_, orders_);
    while (const std::optional<std::string> message = Unframe(orders_)) {
      if (wire::Order order; order.ParseFromString(*message)) Obey(order);
    }
    if (is_open) return;
    input_watch_.reset();
    Stop();
  }

  void Obey(const wire::Order& order) {
    if (order.has_start() && !stopping_) {
      if (const absl::Status started = StartWorker(order.start()); !started.ok()) {
        outputs_.Say(order.start().worker(), started.message());
        SendExit(order.start().worker(), W_EXITCODE(kCannotRun, 0));
      }
    } else if (order.has_stop()) {
      Stop(order.stop());
    } else if (order.has_signal()) {
      // Not the whole group, since it would kill a rank's helpers, such as a loader's workers.
      for (const auto& [pid, worker] : workers_) kill(pid, order.signal());
    } else if (order.has_resize()) {
      outputs_.Resize(order.resize());
    } else if (order.has_input()) {
      inputs_.Deliver(order.input());
    } else if (order.has_debugging()) {
      debugging_ = order.debugging();
      TellAgentOfDebugging();
    } else if (order.has_seat()) {
      const auto& variables = order.seat().environment();
      notes_.Seat(order.seat().worker(), {variables.begin(), variables.end()});
    } else if (order.has_kill()) {
      Kill(order.kill());
    }
  }

  // What a worker has left running, such as a loader's processes, may hold its GPU's memory.
  void Kill(int64_t victim) const {
    for (const auto* processes : {&workers_, &uncollected_}) {
      for (const auto& [pid, worker] : *processes) {
        if (worker == victim) kill(-pid, SIGKILL);
      }
    }
  }

  std::vector<std::string> OnNote(const wire::Note& note) {
    outputs_.Drain();
    wire::Event event;
    *event.mutable_note() = note;
    Send(event);
    if (note.kind() != wire::Note::HOLDS_STATE || !site_.setup.replaces_ranks()) return {};
    elastic_ = true;
    return {"HOROVOD_ELASTIC=1"};
  }

  void OnRequest(const Inputs::Request& request) {
    outputs_.Drain();  // A prompt comes before the request for its answer.
    wire::Event event;
    *event.mutable_request() = request;
    Send(event);
  }

  void OnSignal(int number) {
    // A scheduler that sends one to the supervisor has sent it to the ranks too.
    if (IsForPrograms(number) || number == SIGWINCH) return;
    if (number == SIGCHLD) {
      NoticeExits();
    } else if (number == SIGTERM) {
      wire::Event event;
      event.set_leaving(true);
      if (!stopping_ && !std::exchange(leaving_, true)) Send(event);
    } else {
      if (!stopping_)
        Send(FatalEvent(Failure::Kind::kSupervisorFailed, "its supervisor was stopped"));
      Stop();
    }
  }

  void NoticeExits() {
    std::vector<pid_t> pids = {agent_};
    for (const auto& [pid, worker] : workers_) pids.push_back(pid);
    for (const pid_t pid : pids) {
      siginfo_t info{};
      if (pid == 0 || waitid(P_PID, pid, &info, WEXITED | WNOHANG | WNOWAIT) != 0) continue;
      if (info.si_pid == 0) continue;
      OnExit(pid, info.si_code == CLD_EXITED ? W_EXITCODE(info.si_status, 0) : info.si_status);
    }
    collect_at_ = std::min(collect_at_, Clock::now() + kCollectionDelay);
  }

  // False if there is no child left.
  bool Collect() {
    int status = 0;
    pid_t pid = 0;
    while ((pid = waitpid(-1, &status, WNOHANG)) > 0) OnExit(pid, status);
    uncollected_.clear();
    return pid == 0;
  }

  void OnExit(pid_t pid, int wait_status) {
    if (pid == store_.pid()) return store_.OnExit(wait_status);
    if (pid != agent_ && !workers_.contains(pid)) return;
    outputs_.Drain();
    if (pid == agent_) return OnAgentExit(wait_status);
    SendExit(uncollected_.insert(workers_.extract(pid)).position->second, wait_status);
    if (!workers_.empty()) return;
    idle_at_ = Clock::now() + kIdleTimeout;
    if (stopping_ && !terminated_) TerminateSoon(kTerminationGrace);
  }

  void OnAgentExit(int wait_status) {
    agent_ = 0;
    if (stopping_) return listener_.Close();
    const std::string what = "hvd-agent " + DescribeExit(wait_status);
    agent_deaths_ = Clock::now() - agent_started_ < kIdleTimeout ? agent_deaths_ + 1 : 1;
    if (elastic_ && agent_deaths_ < kMaxAgentDeaths && StartAgent().ok()) {
      outputs_.Say(kAgentWorker,
                   absl::StrCat("hvdrun: host ", site_.setup.host(), ": ", what, "; replacing it"));
      return;
    }
    listener_.Close();
    wire::Event event;
    event.set_agent_gone(what);
    Send(event);
  }

  // `number` is the signal that hvdrun got, or 0 if the job or this host has ended otherwise.
  void Stop(int number = 0) {
    const bool is_first = !std::exchange(stopping_, true);
    const std::chrono::duration<double> grace(site_.setup.grace_seconds());
    if (number == SIGKILL) {
      kill_at_ = Clock::now();
    } else if (number == 0 || workers_.empty()) {
      if (is_first) TerminateSoon(leaving_ ? grace : kTerminationGrace);
    } else {
      if (is_first) kill_at_ = Clock::now() + Scaled(grace, time_scale_);
      if (number == SIGTERM) return Terminate();
      for (const auto& [pid, worker] : workers_) {  // To each group, as a terminal would.
        kill(-pid, number);
        kill(-pid, SIGCONT);
      }
    }
  }

  void TerminateSoon(std::chrono::duration<double> grace) {
    terminate_at_ = Clock::now() + Scaled(kLinger, workers_.empty() ? time_scale_ : 0);
    kill_at_ = std::min(kill_at_, terminate_at_ + Scaled(grace, time_scale_));
  }

  // The agent gets no SIGTERM. It ends when its input closes, so that it can finish its files.
  void Terminate() {
    terminated_ = true;
    for (const pid_t pid : Descendants()) {
      if (pid != agent_ && pid != store_.pid()) kill(pid, SIGTERM);
      kill(pid, SIGCONT);
    }
  }

  void SendExit(int64_t worker, int wait_status) {
    wire::Event event;
    event.mutable_exit()->set_worker(worker);
    event.mutable_exit()->set_wait_status(wait_status);
    Send(event);
  }

  void Send(const wire::Event& event) {
    if (!SendEvent(event)) Stop();
  }

  const Site& site_;
  const double time_scale_ = TimeScale(site_.environment).value_or(1);  // hvdrun has checked it.
  const int cores_ = CountCores();
  EventLoop loop_;
  const Fd signals_ = CatchSignals();
  const Fd input_{fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0)};
  const EventLoop::Watch signal_watch_{loop_, signals_.get(), [this] {
                                         while (const int it = NextSignal(signals_)) OnSignal(it);
                                       }};
  std::optional<EventLoop::Watch> input_watch_{std::in_place, loop_, input_.get(),
                                               [this] { OnInput(); }};
  std::string orders_;
  Outputs outputs_{loop_, [this](const wire::Event& event) { Send(event); }};
  const std::string debugger_socket_ =
      AgentSocketName(site_.setup.job(), site_.setup.host() + "/debugger");
  Inputs inputs_{loop_, [this](const Inputs::Request& request) { OnRequest(request); }};
  const std::string note_socket_ =
      AgentSocketName(site_.setup.job(), site_.setup.host() + "/notes");
  Notes notes_{loop_, [this](const wire::Note& note) { return OnNote(note); }};
  TorchStore store_{loop_, site_, outputs_};
  std::map<pid_t, int64_t> workers_;      // Those that run.
  std::map<pid_t, int64_t> uncollected_;  // Those that have ended, and still own their ids.

  Fd listener_;  // Kept, so that ranks can wait in line for a new agent.
  Fd agent_input_;
  pid_t agent_ = 0;
  Clock::time_point agent_started_;
  int agent_deaths_ = 0;

  bool elastic_ = site_.setup.elastic();
  bool debugging_ = false;
  bool leaving_ = false;
  bool stopping_ = false;
  bool terminated_ = false;
  Clock::time_point collect_at_ = kNever;
  Clock::time_point idle_at_ = kNever;
  Clock::time_point terminate_at_ = kNever;
  Clock::time_point kill_at_ = kNever;
};

}  // namespace

void Supervise(const Site& site) { Supervisor(site).Run(); }

wire::Event FatalEvent(Failure::Kind kind, absl::string_view details) {
  wire::Event event;
  event.set_fatal(std::string(details));
  event.set_fatal_kind(static_cast<uint32_t>(kind));
  return event;
}

Failure::Kind FatalKindOf(const wire::Event& event) {
  const bool known = event.fatal_kind() > 0 && event.fatal_kind() < Failure::kKindCount;
  return known ? static_cast<Failure::Kind>(event.fatal_kind()) : Failure::Kind::kSupervisorFailed;
}

bool SendEvent(const wire::Event& event) {
  return WriteAll(STDOUT_FILENO, Frame(event.SerializeAsString()));
}

}  // namespace hvd::launcher
