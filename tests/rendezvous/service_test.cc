// Real clients against a real server, on loopback.
#include <catch2/catch.hpp>
#include <condition_variable>
#include <deque>
#include <future>
#include <mutex>

#include "absl/strings/str_cat.h"
#include "rendezvous/client.h"
#include "rendezvous/server.h"

namespace hvd {
namespace {

using Catch::Contains;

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
    events.on_failure = [this](int64_t, const std::string& cause) { Push("failure: " + cause); };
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
    b->Arrive(0, 2, {{"X", "\xff"}});
    a->Arrive(1, 2, {{"X", "other"}});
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
    b->ReportEnd(20, "rank 0 died", "", "");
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
    b->Arrive(0, 2, {});
    CHECK(b.Next() == "ABORTED: the agent on host a has left the job");
  }
}

TEST_CASE("a wrong token or job is refused, and harms nobody") {
  const auto server = Serve();
  CHECK_THAT(Agent("a", server->port(), {.job = "j", .token = "x"}).Next(),
             Contains("refused host a: the job token is wrong"));
  CHECK_THAT(Agent("a", server->port(), {.job = "k", .token = "t"}).Next(),
             Contains("does not serve the job 'k'"));
  REQUIRE(server->AddJob({.id = "k", .token = "u"}).ok());
  Agent agent("a", server->port(), {.job = "k", .token = "u"});
  agent->Arrive(0, 1, {});
  CHECK(agent.Next() == "generation 1 a0");
}

TEST_CASE("an agent waits for a late server, but not for ever") {
  const int port = Serve()->port();
  CHECK_THAT(Agent("a", port, {.job = "j", .token = "t", .connect_timeout_seconds = 2}).Next(),
             Contains("did not answer within 2 s"));
  Agent agent("a", port);
  agent->Arrive(0, 1, {});
  const auto server = Serve(port);
  CHECK(agent.Next() == "generation 1 a0");
  CHECK_FALSE(RendezvousServer::Start("127.0.0.1", port, {.id = "j", .token = "t"}).ok());
}

// Two long names stand for the list of a million hosts.
TEST_CASE("a generation may be larger than any request") {
  auto server = Serve();
  Agent a(std::string(9 << 20, 'a'), server->port());
  Agent b(std::string(9 << 20, 'b'), server->port());
  a->Arrive(0, 2, {});
  b->Arrive(1, 2, {});
  const std::string event = a.Next();
  CHECK(event.substr(0, 14) == "generation 1 a");
  CHECK(event.size() > 18 << 20);
}

TEST_CASE("a lone agent serves itself") {
  Agent agent("a", 0);
  agent->Arrive(0, 1, {});
  REQUIRE(agent.Next() == "generation 1 a0");
  const auto store = agent->OpenStore(1);
  REQUIRE(store->Set("key", "value").ok());
  CHECK(store->Get("key").value() == "value");
}

}  // namespace
}  // namespace hvd
