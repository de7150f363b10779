#include "launcher/supervisor/supervisor.h"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <algorithm>
#include <list>

#include "launcher/supervisor/cores.h"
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
    if (const absl::Status started = StartAgent(); started.ok()) {
      event.set_ready(site_.route);
    } else {
      event = FatalEvent(Failure::Kind::kSupervisorFailed, started.message());
    }
    Send(event);
    while (true) {
      const Clock::time_point now = Clock::now();
      if (Due(idle_at_, now)) Stop();
      if (Due(terminate_at_, now)) Terminate();
      if (Due(kill_at_, now)) break;
      if (stopping_ && workers_.empty()) agent_input_.Close();
      if ((Due(collect_at_, now) || stopping_) && !Collect() && stopping_) break;
      const Clock::time_point next = std::min({idle_at_, terminate_at_, kill_at_, collect_at_});
      loop_.RunOnce(
          next == kNever
              ? -1
              : static_cast<int>(std::chrono::ceil<std::chrono::milliseconds>(next - now).count()));
    }
    KillDescendants();
    for (Output& output : outputs_) Drain(output);
  }

 private:
  static constexpr Clock::time_point kNever = Clock::time_point::max();

  struct Output {
    int64_t worker;
    Stream stream;
    Fd pipe;
    std::optional<EventLoop::Watch> watch;
    std::string unfinished_line;  // Only for the agent, whose output hvdrun prints as it comes.
  };

  static bool Due(Clock::time_point& timer, Clock::time_point now) {
    return now >= timer && std::exchange(timer, kNever) != kNever;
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
    HVD_ASSIGN_OR_RETURN(const Fd log, OpenOutput(kAgentWorker, kStderr));
    HVD_ASSIGN_OR_RETURN(
        agent_,
        Spawn({.words = {path, "--listen-fd", absl::StrCat(listener_.get()), "--supervised"},
               .environment = site_.environment,
               .stdio = {input.reader.get(), log.get(), log.get()},
               .inherited_fd = listener_.get()}));
    agent_input_ = std::move(input.writer);
    agent_started_ = Clock::now();
    return absl::OkStatus();
  }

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
    HVD_ASSIGN_OR_RETURN(const Fd out, OpenOutput(start.worker(), kStdout));
    HVD_ASSIGN_OR_RETURN(const Fd err, OpenOutput(start.worker(), kStderr));
    Fd input;
    Fd result;
    if (site_.setup.has_input()) {
      input = FileInMemory(site_.setup.input());
      if (struct stat file{};
          fstat(input.get(), &file) != 0 || file.st_size != site_.setup.input().size()) {
        return SystemError("can't hold the function and its arguments");
      }
      HVD_ASSIGN_OR_RETURN(result, OpenOutput(start.worker(), wire::Event::Output::RESULT));
      program.inherited_fd = result.get();
      variables["HVD_RESULT_FD"] = absl::StrCat(result.get());
    }
    program.stdio = {input.get(), out.get(), err.get()};
    HVD_ASSIGN_OR_RETURN(const pid_t pid, Spawn(program));
    workers_[pid] = start.worker();
    idle_at_ = kNever;
    return absl::OkStatus();
  }

  // Returns the end to write to.
  absl::StatusOr<Fd> OpenOutput(int64_t worker, Stream stream) {
    std::erase_if(outputs_, [](const Output& output) { return !output.watch; });
    HVD_ASSIGN_OR_RETURN(Pipe pipe, MakePipe());
    Output& output = outputs_.emplace_back();
    output.worker = worker;
    output.stream = stream;
    output.pipe = std::move(pipe.reader);
    output.watch.emplace(loop_, output.pipe.get(), [this, &output] { Relay(output); });
    return std::move(pipe.writer);
  }

  // Returns how much it read.
  size_t Relay(Output& output) {
    std::string text;
    if (!ReadSome(output.pipe, text)) output.watch.reset();
    const size_t length = text.size();
    if (output.worker == kAgentWorker) {
      text.insert(0, output.unfinished_line);
      const size_t whole = output.watch ? text.rfind('\n') + 1 : text.size();
      output.unfinished_line = text.substr(whole);
      text.resize(whole);
    }
    if (!text.empty()) SendOutput(output.worker, output.stream, text);
    return length;
  }

  // Relays only what is in the pipe now, since a child of the writer may go on writing.
  void Drain(Output& output) {
    int left = 0;
    ioctl(output.pipe.get(), FIONREAD, &left);
    while (left > 0 && output.watch) left -= static_cast<int>(std::max<size_t>(Relay(output), 1));
  }

  void OnInput() {
    if (!ReadSome(input_, orders_)) Stop();
    while (const std::optional<std::string> message = Unframe(orders_)) {
      wire::Order order;
      if (stopping_ || !order.ParseFromString(*message) || !order.has_start()) continue;
      if (const absl::Status started = StartWorker(order.start()); !started.ok()) {
        SendOutput(order.start().worker(), kStderr, absl::StrCat(started.message(), "\n"));
        SendExit(order.start().worker(), W_EXITCODE(kCannotRun, 0));
      }
    }
  }

  void OnSignal(int number) {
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
    return pid == 0;
  }

  void OnExit(pid_t pid, int wait_status) {
    if (pid != agent_ && !workers_.contains(pid)) return;
    for (Output& output : outputs_) Drain(output);
    if (pid == agent_) return OnAgentExit(wait_status);
    SendExit(workers_.extract(pid).mapped(), wait_status);
    if (workers_.empty()) idle_at_ = Clock::now() + kIdleTimeout;
  }

  void OnAgentExit(int wait_status) {
    agent_ = 0;
    if (stopping_) return listener_.Close();
    const std::string what = "hvd-agent " + DescribeExit(wait_status);
    agent_deaths_ = Clock::now() - agent_started_ < kIdleTimeout ? agent_deaths_ + 1 : 1;
    if (site_.setup.elastic() && agent_deaths_ < kMaxAgentDeaths && StartAgent().ok()) {
      SendOutput(kAgentWorker, kStderr,
                 absl::StrCat("hvdrun: host ", site_.setup.host(), ": ", what, "; replacing it\n"));
      return;
    }
    listener_.Close();
    wire::Event event;
    event.set_agent_gone(what);
    Send(event);
  }

  void Stop() {
    if (std::exchange(stopping_, true)) return;
    input_watch_.reset();
    terminate_at_ = Clock::now() + Scaled(kLinger, workers_.empty() ? time_scale_ : 0);
    kill_at_ = terminate_at_ + Scaled(kTerminationGrace, time_scale_);
  }

  // The agent gets no SIGTERM. It ends when its input closes, so that it can finish its files.
  void Terminate() const {
    for (const pid_t pid : Descendants()) {
      if (pid != agent_) kill(pid, SIGTERM);
      kill(pid, SIGCONT);
    }
  }

  void SendOutput(int64_t worker, Stream stream, const std::string& text) {
    wire::Event event;
    event.mutable_output()->set_worker(worker);
    event.mutable_output()->set_stream(stream);
    event.mutable_output()->set_text(text);
    Send(event);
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
  std::list<Output> outputs_;
  std::map<pid_t, int64_t> workers_;  // Those that run.

  Fd listener_;  // Kept, so that ranks can wait in line for a new agent.
  Fd agent_input_;
  pid_t agent_ = 0;
  Clock::time_point agent_started_;
  int agent_deaths_ = 0;

  bool leaving_ = false;
  bool stopping_ = false;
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
