// Real clients against a real server, on loopback.
#include <catch2/catch.hpp>
#include <condition_variable>
#include <deque>
#include <future>
#include <mutex>

#include "absl/strings/str_cat.h"
#include "platform/crypto.h"
#include "proto/rendezvous.grpc.pb.h"
#include "rendezvous/channel.h"
#include "rendezvous/client.h"
#include "rendezvous/job_credentials.h"
#include "rendezvous/server.h"
#include "rendezvous/wire.h"

namespace hvd {
namespace {

using Catch::Contains;
using rendezvous::Arrive;

// A client whose events come out as text.
class Agent {
 public:
  Agent(const std::string& host, int port, RendezvousOptions options = {.job = "j", .token = "t"}) {
    options.host = host;
    if (port != 0) options.target = absl::StrCat("127.0.0.1:", port);
    RendezvousEvents events;
    events.on_generation = [this](const Generation& generation) {
      std::string text = absl::StrCat("generation ", generation.number);
      for (const Host& it : generation.hosts) absl::StrAppend(&text, " ", it.name, it.ranks[0]);
      for (const auto& [name, value] : generation.settings) absl::StrAppend(&text, " ", value);
      Push(text);
    };
    events.on_refused = [this](int64_t, const absl::Status& why) { Push(why.ToString()); };
    events.on_failure = [this](int64_t, const Failure& cause) {
      Push("failure: " + Describe(cause));
    };
    events.on_lost = [this](const absl::Status& why) { Push("lost: " + why.ToString()); };
    client_ = RendezvousClient::Connect(options, events).value();
  }

  RendezvousClient* operator->() { return client_.get(); }
  void Leave() { client_.reset(); }

  std::string Next() {
    std::unique_lock lock(mutex_);
    if (!pushed_.wait_for(lock, std::chrono::seconds(30), [&] { return !events_.empty(); })) {
      return "nothing";
    }
    std::string event = events_.front();
    events_.pop_front();
    return event;
  }

 private:
  void Push(const std::string& event) {
    const std::lock_guard lock(mutex_);
    events_.push_back(event);
    pushed_.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable pushed_;
  std::deque<std::string> events_;
  std::unique_ptr<RendezvousClient> client_;
};

std::unique_ptr<RendezvousServer> Serve(int port = 0) {
  return RendezvousServer::Start("127.0.0.1", port, {.id = "j", .token = "t"}).value();
}

TEST_CASE("two agents meet, swap keys and hear of a failure") {
  auto server = Serve();
  Agent a("a", server->port());
  Agent b("b", server->port());
  for (int number = 1; number <= 20; ++number) {
    b->Send(Arrive{0, 2, {{"X", "\xff"}}});
    a->Send(Arrive{1, 2, {{"X", "other"}}});
    REQUIRE(a.Next() == absl::StrCat("generation ", number, " b0 a1 \xff"));
    REQUIRE(b.Next() == absl::StrCat("generation ", number, " b0 a1 \xff"));
  }
  const auto store = a->OpenStore(20);
  auto value = std::async([&] { return store->Get("key"); });
  REQUIRE(b->OpenStore(20)->Set("key", "value").ok());
  CHECK(value.get().value() == "value");
  CHECK_FALSE(a->OpenStore(19)->Get("key").ok());

  value = std::async([&] { return store->Get("never"); });
  SECTION("from an agent") {
    b->Send(rendezvous::Report{20, Failure{.details = "rank 0 died"}});
    CHECK(a.Next() == "failure: rank 0 died");
    CHECK(value.get().status().message() == "rank 0 died");
  }
  SECTION("or of the server's end") {
    server.reset();
    CHECK_THAT(a.Next(), Contains("lost") && Contains("is gone"));
    CHECK_FALSE(value.get().ok());
  }
  SECTION("or cancel") {
    store->Cancel();
    CHECK(absl::IsCancelled(value.get().status()));
  }
  SECTION("or leave") {
    a.Leave();
    CHECK(absl::IsCancelled(value.get().status()));
    b->Send(Arrive{0, 2, {}});
    CHECK(b.Next() == "ABORTED: the agent on host a has left the job");
  }
}

// An agent of protocol 1, which knows only the fields that rendezvous.proto had then.
class OldAgent {
 public:
  OldAgent(const std::string& host, int port)
      : stub_(wire::Rendezvous::NewStub(
            rendezvous::OpenChannel(absl::StrCat("127.0.0.1:", port), ""))) {
    context_.set_deadline(std::chrono::system_clock::now() + std::chrono::seconds(60));
    stream_ = stub_->Join(&context_);
    wire::Request request;
    wire::Request::Hello& hello = *request.mutable_hello();
    hello.set_protocol(1);
    hello.set_version("1.0.0");
    hello.set_job("j");
    hello.set_proof(Prove("t", rendezvous::AgentClaim(Next().challenge())));
    hello.set_host(host);
    Send(request);
    REQUIRE(Next().has_welcome());
  }
  ~OldAgent() { context_.TryCancel(); }

  void Send(const wire::Request& request) { REQUIRE(stream_->Write(request)); }
  void Arrive(int worker) {
    wire::Request request;
    request.mutable_arrive()->set_worker(worker);
    request.mutable_arrive()->set_size(2);
    Send(request);
  }
  wire::Notice Next() {
    wire::Notice notice;
    REQUIRE(stream_->Read(&notice));
    return notice;
  }

 private:
  const std::unique_ptr<wire::Rendezvous::Stub> stub_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::ClientReaderWriter<wire::Request, wire::Notice>> stream_;
};

TEST_CASE("agents that send only text are still served") {
  const auto server = Serve();
  OldAgent a("a", server->port()), b("b", server->port());
  a.Arrive(0);
  b.Arrive(1);
  const wire::Notice::Generation whole = a.Next().generation();
  REQUIRE(whole.hosts_size() == 2);
  CHECK((whole.hosts(1).name() == "b" && whole.hosts(1).workers(0) == 1));
  wire::Request request;
  SECTION("a report") {
    request.mutable_report()->set_generation(1);
    request.mutable_report()->set_cause("rank 1 died");
    b.Send(request);
    CHECK(a.Next().failed().cause() == "rank 1 died");
  }
  SECTION("a departure") {
    request.mutable_depart()->set_worker(1);
    request.mutable_depart()->set_cause("rank 1 died");
    b.Send(request);
    a.Arrive(0);
    CHECK(a.Next().refused().reason() == "rank 1 died");
  }
  SECTION("a failure that the rendezvous finds") {
    server->Edit("j", [](rendezvous::Job& job, rendezvous::Actions& out) {
      job.End({1}, {Failure::Kind::kAgentDied, {{"b"}}}, true, out);
    });
    CHECK(a.Next().failed().cause() == "the agent on host b has died");
  }
}

TEST_CASE("agents of different protocols are refused in one job") {
  const auto server = Serve();
  OldAgent old("a", server->port());
  Agent current("b", server->port());
  old.Arrive(0);
  current->Send(Arrive{1, 2});
  for (const std::string& refusal : {current.Next(), old.Next().refused().reason()}) {
    CHECK_THAT(refusal, Contains("host a speaks") && Contains("host b speaks") &&
                            Contains("install the same version"));
  }
}

TEST_CASE("a failure crosses the wire with all its fields, and an unknown kind as its text") {
  const Failure failure{Failure::Kind::kRankEnded, {{"a", 0, 7}, {"\xff"}}, "details", "b", 0, 2.5};
  const rendezvous::Report sent{3, failure, "", std::nullopt, {{"a", true, false}}};
  wire::Request message;
  rendezvous::Encode(sent, message);
  const auto decode = [&] {
    return std::get<rendezvous::Report>(rendezvous::Decode(message).value());
  };
  CHECK(decode().failure == failure);
  CHECK(decode().connections == sent.connections);
  CHECK_FALSE(decode().departure);
  message.mutable_report()->mutable_failure()->set_kind(200);
  CHECK(decode().failure == Failure{.details = "rank 0 on host a exited with code 0"});
}

TEST_CASE("a wrong token or job is refused, and harms nobody") {
  const auto server = Serve();
  CHECK_THAT(Agent("a", server->port(), {.job = "j", .token = "x"}).Next(),
             Contains("refused host a: the job token is wrong"));
  CHECK_THAT(Agent("a", server->port(), {.job = "k", .token = "t"}).Next(),
             Contains("does not serve the job 'k'"));
  REQUIRE(server->AddJob({.id = "k", .token = "u"}).ok());
  Agent agent("a", server->port(), {.job = "k", .token = "u"});
  agent->Send(Arrive{0, 1, {}});
  CHECK(agent.Next() == "generation 1 a0");
}

RendezvousOptions WithTls(const std::string& pem) {
  return {.job = "j", .token = "t", .credentials = pem, .keyed_by_token = true};
}

TEST_CASE("TLS takes the certificate that follows from the token, on both sides") {
  const auto server = Serve();
  const std::string own = JobCredentials("t").value(), other = JobCredentials("u").value();
  CHECK(own == JobCredentials("t").value());
  const Credentials stranger(other);
  const std::string trusting = stranger.key + stranger.certificate + Credentials(own).authority;
  for (const std::string& pem : {other, trusting}) {
    CHECK_THAT(Agent("a", server->port(), WithTls(pem)).Next(),
               Contains("did not take an encrypted connection"));
  }
  Agent agent("a", server->port(), WithTls(own));
  agent->Send(Arrive{0, 1, {}});
  CHECK(agent.Next() == "generation 1 a0");
}

TEST_CASE("an agent waits for a late server, but not for ever") {
  const int port = Serve()->port();
  CHECK_THAT(Agent("a", port, {.job = "j", .token = "t", .connect_timeout_seconds = 2}).Next(),
             Contains("did not answer within 2 s"));
  Agent agent("a", port);
  agent->Send(Arrive{0, 1, {}});
  const auto server = Serve(port);
  CHECK(agent.Next() == "generation 1 a0");
  CHECK_FALSE(RendezvousServer::Start("127.0.0.1", port, {.id = "j", .token = "t"}).ok());
}

// Two long names stand for the list of a million hosts.
TEST_CASE("a generation may be larger than any request") {
  auto server = Serve();
  Agent a(std::string(9 << 20, 'a'), server->port());
  Agent b(std::string(9 << 20, 'b'), server->port());
  a->Send(Arrive{0, 2, {}});
  b->Send(Arrive{1, 2, {}});
  const std::string event = a.Next();
  CHECK(event.substr(0, 14) == "generation 1 a");
  CHECK(event.size() > 18 << 20);
}

TEST_CASE("a lone agent serves itself") {
  Agent agent("a", 0);
  agent->Send(Arrive{0, 1, {}});
  REQUIRE(agent.Next() == "generation 1 a0");
  const auto store = agent->OpenStore(1);
  REQUIRE(store->Set("key", "value").ok());
  CHECK(store->Get("key").value() == "value");
}

}  // namespace
}  // namespace hvd
