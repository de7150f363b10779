#include "daemon/agent.h"

#include <fcntl.h>
#include <sys/socket.h>

#include <algorithm>
#include <tuple>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "daemon/exchange/library_environment.h"
#include "daemon/exchange/network_report.h"
#include "platform/local_socket.h"
#include "platform/resource_limits.h"
#include "platform/settings.h"
#include "platform/status_macros.h"
#include "proto/encryption.h"
#include "rendezvous/job_credentials.h"

namespace hvd {
namespace {

using Clock = std::chrono::steady_clock;

Variables SettingsOf(const Hello& hello) {
  Variables settings;
  for (const auto& [name, value] : hello.variables) {
    if (absl::StartsWith(name, "HOROVOD_") || absl::StartsWith(name, "HVD_"))
      settings[name] = value;
  }
  return settings;
}

bool IsSameJob(const Hello& a, const Hello& b) {
  return std::tie(a.job, a.token, a.subset, a.host, a.rendezvous_port) ==
         std::tie(b.job, b.token, b.subset, b.host, b.rendezvous_port);
}

// Without a rendezvous there are no other hosts, and nothing beyond loopback is touched.
absl::StatusOr<std::string> OwnAddress(const Hello& hello) {
  if (hello.rendezvous_host.empty()) return "127.0.0.1";
  const std::string interfaces = SettingsOf(hello)["HOROVOD_GLOO_IFACE"];
  return interfaces.empty() ? AddressTowards(hello.rendezvous_host)
                            : AddressOfInterface(interfaces);
}

std::string TargetOf(const Hello& hello) {
  if (hello.rendezvous_host.empty()) return "";
  return Endpoint{hello.rendezvous_host, hello.rendezvous_port}.ToString();
}

}  // namespace

Agent::Agent(Fd listener, Fd lifeline)
    : listener_(std::move(listener)),
      lifeline_(std::move(lifeline)),
      listener_watch_(loop_, listener_.get(), [this] { Accept(); }) {
  fcntl(listener_.get(), F_SETFL, O_NONBLOCK);
  fcntl(listener_.get(), F_SETFD, FD_CLOEXEC);
  if (lifeline_.valid()) {
    lifeline_watch_.emplace(loop_, lifeline_.get(), [this] { HearSupervisor(); });
  }
}

Agent::~Agent() {
  // A rank that starts now finds the name free, and starts an agent of its own.
  if (!lifeline_.valid()) shutdown(listener_.get(), SHUT_RDWR);
  if (!generation_) return;
  generation_->Blame({.kind = Failure::Kind::kLauncherEnded, .suspects = {{first_hello_->host}}});
}

bool Agent::Done() const {
  if (lifeline_.valid()) return launcher_gone_;
  return processes_.empty() && callers_.empty() && (!generation_ || generation_->ended()) &&
         !WaitReadable(listener_, 0);
}

void Agent::Run() {
  for (Clock::time_point next_tick = Clock::now() + kTick;;) {
    const bool may_sleep = !generation_ || generation_->Work();
    // The launcher's report needs word of the last exits too.
    if (Done()) return NoticeEndedProcesses(/*watched_too=*/true);
    const auto until_tick = std::chrono::ceil<std::chrono::milliseconds>(next_tick - Clock::now());
    loop_.RunOnce(may_sleep ? static_cast<int>(std::max<int64_t>(until_tick.count(), 0)) : 0);
    if (const Clock::time_point now = Clock::now(); now >= next_tick) {
      next_tick = now - next_tick < kTick / 2 ? next_tick + kTick : now + kTick;
      Tick();
    }
  }
}

void Agent::HearSupervisor() {
  char state = 0;
  launcher_gone_ = read(lifeline_.get(), &state, 1) <= 0;
  debugging_ = state == '1';
}

void Agent::Tick() {
  if (generation_ && debugging_) generation_->ExcuseStalls();
  if (generation_) generation_->Tick();
  if (doorway_) doorway_->Tick();
  if (monitor_) monitor_->Tick();
  NoticeEndedProcesses(/*watched_too=*/false);
}

void Agent::NoticeEndedProcesses(bool watched_too) {
  std::vector<pid_t> ended;
  for (const auto& [pid, process] : processes_) {
    if (process.watch && !watched_too) continue;
    if (process.watched->state() == WatchedProcess::State::kEnded) ended.push_back(pid);
  }
  for (const pid_t pid : ended) OnProcessEnd(pid);
}

void Agent::Accept() {
  Fd socket(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  if (!socket.valid()) return;
  // The rendezvous must hear of a rank's end before it hears from the rank's next program.
  if (!lifeline_.valid()) NoticeEndedProcesses(/*watched_too=*/false);
  const absl::StatusOr<pid_t> pid = TrustedPeer(socket);
  const auto caller = callers_.emplace(callers_.end());
  caller->applicant.socket = std::move(socket);
  if (!pid.ok()) return Refuse(caller, pid.status());
  caller->applicant.process = Watch(*pid);
  caller->watch.emplace(loop_, caller->applicant.socket.get(), [this, caller] { Hear(caller); });
}

std::shared_ptr<const WatchedProcess> Agent::Watch(pid_t pid) {
  // A process in another PID namespace is known by its socket alone.
  if (pid == 0) return std::make_shared<WatchedProcess>(pid);
  Process& process = processes_[pid];
  if (!process.watched) {
    process.watched = std::make_shared<WatchedProcess>(pid);
    // A forked child may keep the socket open after its parent has ended.
    if (const Fd& end = process.watched->end_event(); end.valid()) {
      process.watch.emplace(loop_, end.get(), [this, pid] { OnProcessEnd(pid); });
    }
  }
  return process.watched;
}

void Agent::OnProcessEnd(pid_t pid) {
  const auto node = processes_.extract(pid);
  const Process& process = node.mapped();
  const bool was_waiting = std::erase_if(callers_, [&](const Caller& caller) {
                             return caller.applicant.process == process.watched;
                           }) > 0;
  if (generation_) generation_->NoticeEnd(*process.watched);
  // A script may run one program after another as the same worker.
  if (!process.worker || FindWaiting(*process.worker) != callers_.end()) return;
  // A static job's workers are numbered like its ranks.
  Suspect suspect{.host = first_hello_->host, .worker = *process.worker};
  if (!first_hello_->elastic) suspect.rank = static_cast<int>(*process.worker);
  const Failure end = LossOf(*process.watched, suspect);
  // An elastic job's workers end one by one when it is done, which is no loss.
  if (first_hello_->elastic && !was_waiting && end.wait_status == 0) return;
  const bool told = !was_waiting && generation_ && generation_->WasTold(pid);
  rendezvous_->Send(rendezvous::Depart{*process.worker, end, told});
}

void Agent::Hear(Callers::iterator caller) {
  const absl::StatusOr<Packet> packet = ReceivePacket(caller->applicant.socket);
  if (packet.ok() && !caller->waiting) {
    if (const absl::Status status = Admit(*caller, packet->bytes); !status.ok()) {
      Refuse(caller, status);
    }
    return;
  }
  if (caller->waiting) rendezvous_->Send(rendezvous::Depart{caller->applicant.hello.worker});
  callers_.erase(caller);
}

absl::Status Agent::Admit(Caller& caller, absl::string_view bytes) {
  Hello& hello = caller.applicant.hello;
  const bool whole = wire::Decode(bytes, hello);
  if (hello.protocol != kProtocolVersion) {
    return absl::InvalidArgumentError(
        absl::StrCat("the library speaks protocol ", hello.protocol, ", but the agent, hvd ",
                     kVersion, ", speaks ", kProtocolVersion, "; install one version of hvd"));
  }
  if (!whole) return absl::InvalidArgumentError("the agent received a malformed hello");
  if (first_hello_ && !IsSameJob(*first_hello_, hello)) {
    return absl::InvalidArgumentError(absl::StrCat("the agent of job ", hello.job, " on host ",
                                                   hello.host, " has another token or rendezvous"));
  }
  if (FindWaiting(hello.worker) != callers_.end()) {
    return absl::InvalidArgumentError(absl::StrCat("two processes on host ", hello.host,
                                                   " say that they are rank ", hello.worker));
  }
  const Variables settings = SettingsOf(hello);
  HVD_RETURN_IF_ERROR(Settings::Parse(settings).status());
  HVD_RETURN_IF_ERROR(CheckEncryption(hello));
  // For links and segments. A connection that can't be accepted would look like a silent host.
  HVD_RETURN_IF_ERROR(RequireSpareDescriptors(32));
  HVD_RETURN_IF_ERROR(Register(hello));
  first_hello_->elastic |= hello.elastic;  // A job may become elastic while it runs.

  std::erase_if(hello.cpus, [](int cpu) { return cpu < 0 || cpu >= CPU_SETSIZE; });
  for (const int cpu : hello.cpus) {
    if (std::ranges::find(cpus_, cpu) == cpus_.end()) cpus_.push_back(cpu);
  }
  // An agent that a rank has started would otherwise be bound to that rank's core.
  if (!lifeline_.valid()) AllowCpus(cpus_);
  if (const auto found = processes_.find(caller.applicant.process->pid());
      found != processes_.end()) {
    found->second.worker = hello.worker;
  }
  caller.waiting = true;
  rendezvous_->Send(
      rendezvous::Arrive{hello.worker, hello.size, WithLinkSpeed(settings, address_)});
  return absl::OkStatus();
}

// The first rank has decided how this agent connects. The rendezvous compares the hosts.
absl::Status Agent::CheckEncryption(const Hello& hello) {
  const bool asks = AsksForEncryption(SettingsOf(hello));
  if (!first_hello_ || asks == AsksForEncryption(SettingsOf(*first_hello_))) {
    return absl::OkStatus();
  }
  const std::string late = Describe(Suspect{hello.host, static_cast<int>(hello.worker)});
  const std::string first = Describe(Suspect{hello.host, static_cast<int>(first_hello_->worker)});
  const std::string complaint =
      asks ? EncryptionComplaint(late, first) : EncryptionComplaint(first, late);
  // The other ranks would wait for this one.
  rendezvous_->Send(rendezvous::Depart{hello.worker, Failure{.details = complaint}});
  return absl::InvalidArgumentError(complaint);
}

absl::Status Agent::Register(const Hello& hello) {
  if (rendezvous_ && rendezvous_lost_.ok()) return absl::OkStatus();
  const bool encrypts = !hello.rendezvous_host.empty() && AsksForEncryption(SettingsOf(hello));
  if (!first_hello_) {
    tree_key_.reset();
    if (encrypts) {
      HVD_ASSIGN_OR_RETURN(tree_key_, TlsKey::Derive(hello.token, "the agents' tree"));
    }
    HVD_ASSIGN_OR_RETURN(address_, OwnAddress(hello));
    if (!hello.rendezvous_host.empty()) {
      HVD_ASSIGN_OR_RETURN(TcpListener listener, ListenTcp(address_));
      doorway_.emplace(loop_, std::move(listener), tree_key_, std::bind_front(&Agent::Offer, this));
    }
    AdoptEnvironment(hello, address_);
  }
  RendezvousOptions options{.target = TargetOf(hello),
                            .job = hello.job,
                            .token = hello.token,
                            .credentials = hello.credentials,
                            .subset = hello.subset,
                            .host = hello.host,
                            .address = address_,
                            .port = doorway_ ? doorway_->port() : 0};
  // A standing rendezvous always speaks TLS, with the cluster's certificates.
  if (encrypts && options.credentials.empty()) {
    HVD_ASSIGN_OR_RETURN(options.credentials, JobCredentials(hello.token));
    options.keyed_by_token = true;
  }
  HVD_ASSIGN_OR_RETURN(rendezvous_, RendezvousClient::Connect(options, EventsForLoop()));
  rendezvous_lost_ = absl::OkStatus();
  first_hello_ = hello;
  if (!monitor_) {
    monitor_ = JobMonitor::Open(loop_, options, [this] {
      return generation_ ? generation_->Snapshot() : GenerationSnapshot{};
    });
  }
  return absl::OkStatus();
}

RendezvousEvents Agent::EventsForLoop() {
  const auto on_loop = [this](auto handler) {
    return [this, handler](auto... arguments) { loop_.Post([=] { handler(arguments...); }); };
  };
  const auto is_running = [this](int64_t number) {
    return generation_ && generation_->number() == number;
  };
  return {
      .on_generation = on_loop([this](const Generation& it) { StartGeneration(it); }),
      .on_refused = on_loop([this](int64_t worker, const absl::Status& reason) {
        if (const auto caller = FindWaiting(worker); caller != callers_.end())
          Refuse(caller, reason);
      }),
      .on_failure = on_loop([this, is_running](int64_t number, const Failure& cause) {
        if (is_running(number)) generation_->Fail(cause);
      }),
      .on_hosts_updated = on_loop([this, is_running](int64_t number, uint32_t updates) {
        if (is_running(number)) generation_->NoticeHostUpdates(updates);
      }),
      .on_host_name = on_loop([this, is_running](int64_t number, int host, const std::string& it) {
        if (is_running(number)) generation_->NoticeName(host, it);
      }),
      // A generation that is running needs the rendezvous only to open connections.
      .on_lost = on_loop([this](const absl::Status& reason) {
        rendezvous_lost_ = absl::UnavailableError(reason.message());
        for (auto caller = callers_.begin(); caller != callers_.end();) {
          if (const auto at = caller++; at->waiting) Refuse(at, rendezvous_lost_);
        }
      }),
  };
}

void Agent::StartGeneration(const Generation& generation) {
  loop_.owner().Check();
  const auto own = std::ranges::find_if(generation.hosts, [&](const Host& host) {
    return host.name == first_hello_->host && host.address == address_ &&
           host.port == (doorway_ ? doorway_->port() : 0);
  });
  if (own == generation.hosts.end()) return;
  if (generation_) generation_->Blame({.details = "a new generation has formed"});
  const bool probe = generation_ && generation_->lost_unknown_peer();
  generation_.reset();

  std::vector<Applicant> applicants;
  std::optional<int> absent;
  for (const int64_t worker : own->workers) {
    if (const auto caller = FindWaiting(worker); caller != callers_.end()) {
      caller->watch.reset();
      applicants.push_back(std::move(caller->applicant));
      callers_.erase(caller);
    } else {
      applicants.push_back({.process = std::make_shared<WatchedProcess>(0)});
      absent = own->ranks[applicants.size() - 1];
    }
  }
  auto started = LiveGeneration::Start(
      {loop_, gpu_library_, reaper_, rendezvous_, first_hello_->token, probe, tree_key_},
      generation, static_cast<int>(own - generation.hosts.begin()), applicants);
  if (started.ok()) {
    generation_ = *std::move(started);
    monitor_->Follow(generation, *rendezvous_);
    if (doorway_) doorway_->OfferAgain();
    // The ranks that are present are welcomed all the same, since elastic ranks can recover from a
    // failed generation, but not from a failed init().
    if (absent) {
      generation_->Blame(
          {.kind = Failure::Kind::kRankLeftWhileForming, .suspects = {{own->name, *absent}}});
    }
    return;
  }
  const Failure cause{.kind = Failure::Kind::kHostError,
                      .suspects = {{own->name}},
                      .details = std::string(started.status().message()),
                      .reporter = own->name};
  rendezvous_->Send(rendezvous::Report{generation.number, cause});
  for (Applicant& applicant : applicants) {
    Refuse(callers_.emplace(callers_.end(), std::move(applicant)),
           {started.status().code(), Describe(cause)});
  }
}

bool Agent::Offer(const Greeting& greeting, TreeSocket& socket) {
  if (!generation_ || greeting.generation > generation_->number()) return false;
  if (greeting.generation == generation_->number()) generation_->Adopt(greeting, std::move(socket));
  return true;
}

Agent::Callers::iterator Agent::FindWaiting(int64_t worker) {
  return std::ranges::find_if(callers_, [&](const Caller& caller) {
    return caller.waiting && caller.applicant.hello.worker == worker;
  });
}

void Agent::Refuse(Callers::iterator caller, const absl::Status& reason) {
  loop_.owner().Check();
  // Other codes mean other things to a rank, such as that it was interrupted.
  const bool keeps_code = absl::IsNotFound(reason) || absl::IsInvalidArgument(reason) ||
                          absl::IsResourceExhausted(reason);
  const Welcome refusal{
      Outcome::Of(keeps_code ? reason : absl::UnavailableError(reason.message()))};
  SendPacket(caller->applicant.socket, wire::Encode(refusal)).IgnoreError();
  callers_.erase(caller);
}

}  // namespace hvd
