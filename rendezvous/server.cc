// One thread and one completion queue carry all calls. gRPC's synchronous API would take two
// threads per agent, and its callback API naps when idle.
#include "rendezvous/server.h"

#include <grpcpp/grpcpp.h>

#include <algorithm>
#include <deque>
#include <map>
#include <mutex>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "platform/crypto.h"
#include "platform/settings.h"
#include "platform/status_macros.h"
#include "proto/rendezvous.grpc.pb.h"
#include "proto/types.h"
#include "rendezvous/acceptor.h"
#include "rendezvous/excerpt.h"
#include "rendezvous/job_credentials.h"
#include "rendezvous/porter.h"
#include "rendezvous/wire.h"

namespace hvd::rendezvous {
namespace {

constexpr auto kTickPeriod = std::chrono::milliseconds(250);
constexpr auto kHandshakeTimeout = std::chrono::seconds(30);
constexpr auto kFlushTimeout = std::chrono::milliseconds(200);
// These hold for a standing rendezvous, where one user must not exhaust what all share.
constexpr auto kIdleJobExpiry = std::chrono::minutes(2);
constexpr int kMaxJobsPerUser = 4096;

// An agent that takes no excerpt gets the list of all hosts. Stored as an unknown field, the list
// is the same on the wire, but copying it copies one block of bytes and not several objects for
// each host.
wire::Notice Serialized(const Formed& formed) {
  wire::Notice fields, bytes;
  Encode(formed, fields);
  wire::Notice::GetReflection()->MutableUnknownFields(&bytes)->AddLengthDelimited(
      wire::Notice::kGenerationFieldNumber, fields.generation().SerializeAsString());
  return bytes;
}

struct JobEntry {
  ServedJob served;
  Job state;
  int agents = 0;
  bool spent = false;  // All its agents have come and gone.
  Clock::time_point used = Clock::now();
};

struct Call {
  enum class Step : uint8_t { kAccept, kRead, kWrite, kFinish };
  struct Tag {
    Call* call;
    Step step;
  };

  AgentId id = 0;
  grpc::ServerContext context;
  grpc::ServerAsyncReaderWriter<wire::Notice, wire::Request> stream{&context};
  Tag accept{this, Step::kAccept};
  Tag read{this, Step::kRead};
  Tag write{this, Step::kWrite};
  Tag finish{this, Step::kFinish};
  int outstanding = 0;  // Tags that gRPC still holds.
  wire::Request incoming;
  std::deque<wire::Notice> outgoing;  // The front one is being written.
  std::optional<grpc::Status> ending;
  std::optional<Clock::time_point> hello_due;
  std::string challenge;
  bool takes_excerpts = false;
  JobEntry* job = nullptr;  // With `membership`: set from Hello until the call ends.
  Membership* membership = nullptr;
};

class Server final : public RendezvousServer {
 public:
  ~Server() override {
    porter_.reset();
    if (server_ != nullptr) {
      {
        const std::lock_guard lock(mutex_);
        stopping_ = true;
        for (auto& [id, call] : calls_) {
          if (!call.challenge.empty()) End(call, {grpc::UNAVAILABLE, "it has shut down"});
        }
      }
      server_->Shutdown(std::chrono::system_clock::now() + kFlushTimeout);
      thread_.join();
    }
    if (queue_ == nullptr) return;
    queue_->Shutdown();
    void* tag = nullptr;
    for (bool ok = false; queue_->Next(&tag, &ok);) {
    }
  }

  absl::Status ListenOn(const Endpoint& where, const std::string& token) {
    HVD_ASSIGN_OR_RETURN(TcpListener listener, ListenAt(where));
    port_ = listener.port;
    // Where OpenSSL is set up to refuse the key, a plain job still runs, and an encrypted job's
    // agents report the same error.
    const absl::StatusOr<std::string> pem = JobCredentials(token);
    HVD_RETURN_IF_ERROR(Listen(where.ToString(), [&](grpc::ServerBuilder& builder) {
      plain_ = AddAcceptor(builder, grpc::InsecureServerCredentials());
      if (pem.ok()) tls_ = AddAcceptor(builder, MutualTls(*pem));
    }));
    porter_.emplace(std::move(listener.socket), [this](const Fd& from, Fd socket, bool tls) {
      if (const auto& acceptor = tls ? tls_ : plain_) HandOver(from, socket, *acceptor);
    });
    return absl::OkStatus();
  }

  absl::Status Listen(const std::string& where,
                      const std::function<void(grpc::ServerBuilder&)>& add_ports) override {
    grpc::ServerBuilder builder;
    add_ports(builder);
    // Otherwise two jobs could share a port, and each get half of the other's agents.
    builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
    builder.SetMaxReceiveMessageSize(kMaxMessageBytes);
    builder.RegisterService(&service_);
    queue_ = builder.AddCompletionQueue();
    server_ = builder.BuildAndStart();
    if (server_ == nullptr) {
      return absl::UnavailableError(absl::StrCat("the rendezvous cannot listen on ", where));
    }
    Accept();
    thread_ = std::thread([this] { Serve(); });
    return absl::OkStatus();
  }

  int port() const override { return port_; }

  bool InUse() override {
    const std::lock_guard lock(mutex_);
    return Clock::now() - heard_ < Policy().silence &&
           std::ranges::any_of(jobs_, [](const auto& it) { return it.second.agents > 0; });
  }

  absl::Status AddJob(ServedJob job) override {
    const std::lock_guard lock(mutex_);
    if (const auto found = jobs_.find(job.id); found != jobs_.end()) {
      JobEntry& entry = found->second;
      if (!job.owner || job.owner != entry.served.owner) {
        return absl::AlreadyExistsError("job " + job.id + " exists");
      }
      if (std::exchange(entry.spent, false)) entry.served.token = job.token;
      entry.used = Clock::now();
      return absl::OkStatus();
    }
    const auto same_owner = [&](const auto& it) { return it.second.served.owner == job.owner; };
    if (std::ranges::count_if(jobs_, same_owner) >= kMaxJobsPerUser) {
      return absl::ResourceExhaustedError(
          absl::StrCat("a user can have at most ", kMaxJobsPerUser, " recent jobs"));
    }
    jobs_.emplace(job.id, JobEntry{job, Job(job.policy, RandomHex(16))});
    return absl::OkStatus();
  }

  void Edit(const std::string& job, const std::function<void(Job&, Actions&)>& edit) override {
    const std::lock_guard lock(mutex_);
    const auto found = jobs_.find(job);
    if (found == jobs_.end()) return;
    Actions actions;
    edit(found->second.state, actions);
    Perform(found->second, actions);
  }

 private:
  void Serve() {
    Clock::time_point next_tick = Clock::now();
    while (true) {
      void* tag = nullptr;
      bool ok = false;
      const auto event =
          queue_->AsyncNext(&tag, &ok, std::chrono::system_clock::now() + kTickPeriod);
      const std::lock_guard lock(mutex_);
      if (event == grpc::CompletionQueue::GOT_EVENT) Complete(*static_cast<Call::Tag*>(tag), ok);
      if (stopping_ && calls_.empty()) return;
      if (const auto now = Clock::now(); now >= next_tick) {
        next_tick = now + kTickPeriod;
        Tick(now);
      }
    }
  }

  void Tick(Clock::time_point now) {
    std::erase_if(jobs_, [&](const auto& it) {
      const JobEntry& job = it.second;
      return job.served.owner && job.agents == 0 && now - job.used > kIdleJobExpiry;
    });
    for (auto& [id, job] : jobs_) {
      Actions actions;
      job.state.Tick(now, actions);
      Perform(job, actions);
    }
    for (auto& [id, call] : calls_) {
      if (call.hello_due && now > *call.hello_due) call.context.TryCancel();
    }
  }

  void Accept() {
    Call& call = calls_[++last_id_];
    call.id = last_id_;
    ++call.outstanding;
    service_.RequestJoin(&call.context, &call.stream, queue_.get(), queue_.get(), &call.accept);
  }

  void Complete(Call::Tag tag, bool ok) {
    Call& call = *tag.call;
    switch (tag.step) {
      case Call::Step::kAccept:
        if (ok && !stopping_) Greet(call);
        break;
      case Call::Step::kRead:
        if (ok && !call.ending) Receive(call);
        if (!ok) End(call, grpc::Status::OK);
        Read(call);
        break;
      case Call::Step::kWrite:
        call.outgoing.pop_front();
        Flush(call);
        break;
      case Call::Step::kFinish:
        break;
    }
    if (--call.outstanding == 0) calls_.erase(call.id);
  }

  void Greet(Call& call) {
    Accept();
    call.challenge = RandomHex(16);
    call.hello_due = Clock::now() + kHandshakeTimeout;
    wire::Notice notice;
    notice.set_challenge(call.challenge);
    Send(call, std::move(notice));
    Read(call);
  }

  void Receive(Call& call) {
    if (call.job == nullptr) {
      if (grpc::Status status = Admit(call, call.incoming.hello()); !status.ok()) End(call, status);
    } else if (const std::optional<Request> request = Decode(call.incoming)) {
      Actions actions;
      heard_ = Clock::now();
      call.membership->Handle(call.id, *request, heard_, actions);
      if (call.membership != &call.job->state.Find("")) {
        // A subset's generations and ranks are not those of the job, which the launcher follows.
        std::erase_if(actions.news, [](const News& news) {
          return std::holds_alternative<Formed>(news) || std::holds_alternative<Returned>(news);
        });
      }
      Perform(*call.job, actions);
    } else {
      End(call, {grpc::INVALID_ARGUMENT, "it got a message that it does not know"});
    }
  }

  grpc::Status Admit(Call& call, const wire::Request::Hello& hello) {
    if (hello.protocol() != kRpcVersion) {
      return {grpc::FAILED_PRECONDITION, VersionComplaint(hello.protocol(), hello.version())};
    }
    const auto found = jobs_.find(hello.job());
    if (found == jobs_.end()) {
      return {grpc::PERMISSION_DENIED, "it does not serve the job '" + hello.job() +
                                           "'; HVD_JOB_ID must be the same for all ranks"};
    }
    JobEntry& job = found->second;
    if (!IsProof(hello.proof(), job.served.token, AgentClaim(call.challenge))) {
      return {grpc::UNAUTHENTICATED,
              "the job token is wrong; HVD_JOB_TOKEN must be the same for all ranks, and so must "
              "HVD_ENCRYPT"};
    }
    ++job.agents;
    job.spent = false;
    call.hello_due.reset();
    call.takes_excerpts = hello.takes_excerpts();
    call.job = &job;
    call.membership = &job.state.Find(hello.subset());
    call.membership->Connect(
        call.id, {.name = hello.host(), .address = hello.address(), .port = hello.port()},
        Clock::now(), hello.has_agent_protocol() ? hello.agent_protocol() : 1);
    wire::Notice notice;
    notice.set_welcome(Prove(job.served.token, ServerClaim(hello.nonce())));
    Send(call, std::move(notice));
    return grpc::Status::OK;
  }

  void End(Call& call, const grpc::Status& status) {
    if (call.ending) return;
    call.ending = status;
    if (call.outgoing.empty()) Flush(call);
    JobEntry* job = std::exchange(call.job, nullptr);
    // When the rendezvous itself shuts down, its agents have not failed.
    if (job == nullptr || stopping_) return;
    Actions actions;
    call.membership->Disconnect(call.id, actions);
    Perform(*job, actions);
    job->used = Clock::now();
    if (--job->agents > 0 || !job->served.owner) return;
    job->state = Job(job->served.policy, RandomHex(16));
    job->spent = true;
  }

  void Perform(const JobEntry& job, Actions& actions) {
    std::map<const Generation*, wire::Notice> rosters;
    std::map<const Generation*, ExcerptWriter> excerpts;
    for (const Actions::Letter& letter : actions.letters) {
      const auto found = calls_.find(letter.agent);
      if (found == calls_.end() || found->second.ending) continue;
      wire::Notice notice;
      const auto* formed = std::get_if<Formed>(&letter.notice);
      if (formed && found->second.takes_excerpts) {
        const auto writer =
            excerpts.try_emplace(formed->generation.get(), formed->generation).first;
        notice = writer->second.NoticeFor(formed->host);
      } else if (formed) {
        const auto [roster, is_new] = rosters.try_emplace(formed->generation.get());
        if (is_new) roster->second = Serialized(*formed);
        notice = roster->second;
      } else {
        Encode(letter.notice, notice);
      }
      Send(found->second, std::move(notice));
    }
    if (!job.served.on_news) return;
    for (News& news : actions.news) job.served.on_news(std::move(news));
  }

  static void Read(Call& call) {
    if (call.ending) return;
    ++call.outstanding;
    call.stream.Read(&call.incoming, &call.read);
  }

  static void Send(Call& call, wire::Notice notice) {
    call.outgoing.push_back(std::move(notice));
    if (call.outgoing.size() == 1) Flush(call);
  }

  // Call it only while no write is under way.
  static void Flush(Call& call) {
    if (!call.outgoing.empty()) {
      ++call.outstanding;
      call.stream.Write(call.outgoing.front(), &call.write);
    } else if (call.ending) {
      ++call.outstanding;
      call.stream.Finish(*call.ending, &call.finish);
    }
  }

  wire::Rendezvous::AsyncService service_;
  std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  std::unique_ptr<grpc::Server> server_;
  std::unique_ptr<Acceptor> plain_, tls_;
  std::optional<Porter> porter_;
  int port_ = 0;
  std::thread thread_;

  std::mutex mutex_;  // Guards the rest.
  std::map<std::string, JobEntry> jobs_;
  std::map<AgentId, Call> calls_;
  AgentId last_id_ = 0;
  Clock::time_point heard_;
  bool stopping_ = false;
};

}  // namespace
}  // namespace hvd::rendezvous

namespace hvd {

absl::StatusOr<std::unique_ptr<RendezvousServer>> RendezvousServer::Start(
    const std::string& address, int port, ServedJob first) {
  auto server = std::make_unique<rendezvous::Server>();
  const std::string token = first.token;
  HVD_RETURN_IF_ERROR(server->AddJob(std::move(first)));
  HVD_RETURN_IF_ERROR(server->ListenOn({address, port}, token));
  return server;
}

std::unique_ptr<RendezvousServer> RendezvousServer::Create() {
  return std::make_unique<rendezvous::Server>();
}

}  // namespace hvd
