#include "launcher/job/host_link.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <filesystem>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "launcher/supervisor/supervisor.h"
#include "launcher/system/environment.h"
#include "launcher/system/frames.h"
#include "platform/status_macros.h"

namespace hvd::launcher {
namespace {

using Kind = Failure::Kind;

constexpr size_t kMaxComplaintBytes = 2000;
// The supervisor's own grace, and as much again for MPS and for the last output.
constexpr auto kStopTimeout = 2 * kTerminationGrace;
// Enough for an order to get through ssh.
constexpr auto kKillTimeout = std::chrono::seconds(2);

std::vector<std::string> SupervisorCommand(const Options& options, const std::string& host,
                                           bool local) {
  std::error_code ignored;
  const std::string self = std::filesystem::read_symlink("/proc/self/exe", ignored);
  if (local) return {self, kSuperviseFlag};
  if (options.slurm) {
    // One task with all that the job has on the node. Its output is not text, so it can't wait for
    // the end of a line.
    return {"srun",
            "--nodes=1",
            "--ntasks=1",
            "--ntasks-per-node=1",
            "--nodelist=" + host,
            "--overlap",
            "--whole",
            "--cpu-bind=none",
            "--mpi=none",
            "--unbuffered",
            "--quiet",
            "--job-name=hvdrun",
            self,
            kSuperviseFlag};
  }
  // The only text that a remote shell sees.
  const std::string remote = absl::StrCat(ShellQuote(self), " ", kSuperviseFlag);
  // The MPI operator's stand-in for ssh.
  const std::string agent = Lookup(options.environment, "OMPI_MCA_plm_rsh_agent");
  if (absl::EndsWith(agent, "/kubexec.sh")) return {agent, host, remote};
  // Other agents notice a dead host far sooner than ssh's keep-alives, but it may have been the
  // only host.
  std::vector<std::string> words = {"ssh", "-T"};
  for (const char* option : {"BatchMode=yes", "StrictHostKeyChecking=no", "ServerAliveInterval=30",
                             "ServerAliveCountMax=10"}) {
    words.insert(words.end(), {"-o", option});
  }
  words.insert(words.end(), options.ssh_flags.begin(), options.ssh_flags.end());
  words.insert(words.end(), {host, remote});
  return words;
}

// The environment for ssh or srun. srun would apply the allocation's requests for each task, or for
// all nodes, to the one task of the step.
Variables CarrierEnvironment(const Options& options, bool local) {
  Variables variables = options.environment;
  if (local || !options.slurm) return variables;
  for (const char* name : {"SLURM_GPUS", "SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND",
                           "SLURM_NTASKS_PER_GPU", "SLURM_TRES_BIND", "SLURM_TRES_PER_TASK"}) {
    variables.erase(name);
  }
  return variables;
}

}  // namespace

HostLink::HostLink(EventLoop& loop, const Options& options, const std::string& host, bool local,
                   Handler on_event)
    : options_(options),
      local_(local),
      on_event_(std::move(on_event)),
      deadline_(Clock::now() + options.start_timeout) {
  if (const absl::Status opened = Open(loop, host); !opened.ok()) {
    complaints_ = std::string(opened.message());
  }
}

HostLink::~HostLink() {
  if (pid_ == 0) return;
  kill(pid_, local_ ? SIGHUP : SIGKILL);
  if (!local_) waitpid(pid_, nullptr, 0);
}

absl::Status HostLink::Open(EventLoop& loop, const std::string& host) {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    return SystemError("can't make a socket");
  }
  socket_ = Fd(ends[0]);
  const Fd theirs(ends[1]);
  HVD_ASSIGN_OR_RETURN(Pipe errors, MakePipe());
  HVD_ASSIGN_OR_RETURN(pid_, Spawn({.words = SupervisorCommand(options_, host, local_),
                                    .environment = CarrierEnvironment(options_, local_),
                                    .stdio = {theirs.get(), theirs.get(), errors.writer.get()},
                                    .signal_on_parent_death = SIGHUP}));
  fcntl(socket_.get(), F_SETFL, O_NONBLOCK);
  stderr_ = std::move(errors.reader);
  socket_watch_.emplace(loop, socket_.get(), [this] {
    Transmit();
    Receive();
  });
  stderr_watch_.emplace(loop, stderr_.get(), [this] { ReadComplaints(); });
  return absl::OkStatus();
}

void HostLink::Send(const wire::Order& order) {
  outgoing_ += Frame(order.SerializeAsString());
  Transmit();
}

void HostLink::Stop(int signal) {
  const bool is_first = !std::exchange(stopping_, true);
  if (!is_first && signal == 0) return;
  if (route_) {
    wire::Order order;
    order.set_stop(signal);
    Send(order);
  } else {
    outgoing_.clear();
    sent_ = 0;
    shutdown(socket_.get(), SHUT_WR);
  }
  const Clock::time_point now = Clock::now();
  if (is_first) {
    // An ssh that has yet to connect has nothing to clean up.
    deadline_ = now + (greeted_ || local_ ? kStopTimeout : Clock::duration::zero());
    if (route_ && (signal != 0 || leaving_)) deadline_ += Scaled(options_.grace, 1);
  }
  killed_ |= signal == SIGKILL;
  if (killed_) deadline_ = std::min(deadline_, now + kKillTimeout);
}

void HostLink::Poll(Clock::time_point now) {
  int status = 0;
  // All that the supervisor said comes before the news of its end.
  if (!socket_watch_ && (pid_ == 0 || waitpid(pid_, &status, WNOHANG) != 0)) {
    if (stderr_watch_) ReadComplaints();
    const char* carrier = options_.slurm ? "srun" : "ssh";
    const char* program =
        local_ || (greeted_ && WEXITSTATUS(status) != 255) ? "its supervisor" : carrier;
    Fail(Kind::kSupervisorFailed, std::exchange(pid_, 0) == 0
                                      ? "it can't be started"
                                      : absl::StrCat(program, " ", DescribeExit(status)));
    over_ = true;
  } else if (now >= deadline_ && stopping_) {
    over_ = true;
  } else if (now >= deadline_ && !route_) {
    Fail(Kind::kSupervisorLate,
         absl::StrCat("it was not ready within ", options_.start_timeout.count(),
                      " s (see --start-timeout)"));
  }
}

void HostLink::Transmit() {
  if (!socket_watch_) return;
  if (!outgoing_.empty()) {
    const ssize_t length =
        send(socket_.get(), outgoing_.data() + sent_, outgoing_.size() - sent_, MSG_NOSIGNAL);
    sent_ += std::max<ssize_t>(length, 0);
    if (sent_ == outgoing_.size() || (length < 0 && errno != EAGAIN)) {
      outgoing_ = std::string();
      sent_ = 0;
    }
  }
  socket_watch_->WantWritable(!outgoing_.empty());
}

void HostLink::Receive() {
  if (!ReadSome(socket_, incoming_)) socket_watch_.reset();
  if (!greeted_ && !ReadGreeting()) return;
  while (const std::optional<std::string> message = Unframe(incoming_)) {
    wire::Event event;
    if (!event.ParseFromString(*message)) {
      Fail(Kind::kSupervisorFailed, "something other than its supervisor writes to the connection");
    } else if (event.has_fatal()) {
      Fail(FatalKindOf(event), event.fatal());
    } else {
      if (event.has_ready()) {
        route_ = event.ready();
        complaints_.clear();  // Banners and warnings about host keys.
      }
      leaving_ |= event.has_leaving();
      on_event_(event);
      // A slow reader of the output is not the supervisor's fault.
      if (stopping_ && !killed_) deadline_ = std::max(deadline_, Clock::now() + kTerminationGrace);
    }
  }
}

bool HostLink::ReadGreeting() {
  const size_t start = incoming_.find(kGreeting);
  const size_t end = incoming_.find('\n', start);
  if (end == incoming_.npos) return false;
  const std::string release = incoming_.substr(start, end - start).substr(sizeof(kGreeting) - 1);
  incoming_.erase(0, end + 1);
  greeted_ = release == Release();
  if (!greeted_)
    Fail(Kind::kWrongVersion,
         absl::StrCat("it has hvd ", release, ", but this machine has ", Release()));
  return greeted_;
}

void HostLink::ReadComplaints() {
  if (!ReadSome(stderr_, complaints_)) stderr_watch_.reset();
  complaints_.erase(0, complaints_.size() - std::min(complaints_.size(), kMaxComplaintBytes));
}

void HostLink::Fail(Kind kind, const std::string& details) {
  if (stopping_) return;
  Stop();
  const std::string said =
      absl::StrReplaceAll(absl::StripAsciiWhitespace(complaints_), {{"\r", ""}, {"\n", "\n    "}});
  on_event_(FatalEvent(kind, absl::StrCat(details, said.empty() ? "" : ": ", said)));
}

}  // namespace hvd::launcher
