#include "rendezvous/membership.h"

#include <catch2/catch.hpp>
#include <random>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "rendezvous/job.h"

namespace hvd::rendezvous {
namespace {

using Catch::Contains;
using namespace std::chrono_literals;

Failure Text(const std::string& text) { return {.details = text}; }

Failure ExitOf(int rank, const std::string& host) {
  return {.kind = Failure::Kind::kRankEnded, .suspects = {{host, rank}}, .wait_status = 1 << 8};
}

// Agents 0, 1 and 2 are on hosts a, b and c.
struct Rig {
  explicit Rig(Policy policy = {}) : membership(policy, "nonce") {
    for (const AgentId agent : {0, 1, 2}) {
      membership.Connect(agent, {.name = std::string(1, static_cast<char>('a' + agent))}, now);
    }
  }

  void Send(AgentId agent, const Request& request) { membership.Handle(agent, request, now, out); }

  void Wait(std::chrono::seconds duration, const std::vector<AgentId>& beating) {
    for (const auto end = now + duration; now < end; now += 1s) {
      for (const AgentId agent : beating) Send(agent, Heartbeat{});
      membership.Tick(now, out);
    }
  }

  // What the agent was told since the last call.
  std::string Heard(AgentId agent) {
    std::vector<std::string> lines;
    for (const auto& [to, notice] : std::exchange(out, {}).letters) {
      if (to != agent) continue;
      std::visit(Cases{[](const Heartbeat&) {},
                       [&](const Formed& it) {
                         lines.push_back(absl::StrCat("generation ", it.generation->number));
                         for (const Host& host : it.generation->hosts) {
                           absl::StrAppend(&lines.back(), " ", host.name,
                                           absl::StrJoin(host.ranks, ","));
                         }
                       },
                       [&](const Refused& it) { lines.push_back(it.reason.ToString()); },
                       [&](const Failed& it) { lines.push_back("failed: " + Describe(it.cause)); },
                       [&](const HostsUpdated& it) {
                         lines.emplace_back(it.updates == kHostsAdded ? "added" : "removed");
                       },
                       [&](const Value& it) { lines.push_back(it.value.value_or("no value")); }},
                 notice);
    }
    return absl::StrJoin(lines, "; ");
  }

  Clock::time_point now;
  Membership membership;
  Actions out;
};

// Workers 0 and 1 run on hosts a and b.
Rig Running(Policy policy = {.elastic = true}) {
  Rig rig(policy);
  rig.membership.Add({0, 1});
  rig.Send(0, Arrive{0, 2});
  rig.Send(1, Arrive{1, 2});
  REQUIRE(rig.Heard(0) == "generation 1 a0 b1");
  return rig;
}

TEST_CASE("a static generation forms when all wait, with hosts in the order of their ranks") {
  Rig rig;
  rig.Send(0, Arrive{1, 3});
  rig.Send(1, Arrive{2, 3});
  rig.Send(0, Depart{1});
  rig.Send(1, Arrive{0, 3});
  CHECK(rig.Heard(0).empty());
  rig.Send(0, Arrive{1, 3});
  CHECK(rig.Heard(0) == "generation 1 b0,2 a1");
}

TEST_CASE("whatever keeps a static job from forming refuses those who wait and those who come") {
  Rig rig;
  rig.Send(0, Arrive{0, 4});
  rig.Send(1, Arrive{1, 4});
  std::string cause = "it died";
  SECTION("an agent's word") { rig.Send(1, Depart{1, Text(cause)}); }
  SECTION("the launcher's word") { rig.membership.End({3}, Text(cause), false, rig.out); }
  SECTION("a dead agent") {
    rig.membership.Disconnect(1, rig.out);
    cause = "the agent on host b has died";
  }
  SECTION("a silent agent") {
    rig.Wait(7s, {0});
    cause = "host b has been silent for 5 s";
  }
  SECTION("another size") {
    rig.Send(2, Arrive{2, 3});
    cause = "rank 2 on host c says that the job has 3 ranks, but earlier ranks said 4";
  }
  SECTION("the same rank twice") {
    rig.Send(2, Arrive{1, 4});
    cause = "rank 1 on host c has the same rank as a process on host b";
  }
  SECTION("an agent of another protocol") {
    rig.membership.Connect(3, {.name = "d"}, rig.now, kProtocolVersion + 1);
    rig.Send(3, Arrive{3, 4});
    cause =
        absl::StrCat("host d speaks protocol ", kProtocolVersion + 1, ", but the agent on host a");
  }
  CHECK_THAT(rig.Heard(0), Contains(cause));
  rig.Send(2, Arrive{2, 4});
  CHECK_THAT(rig.Heard(2), Contains(cause));
}

TEST_CASE("without a launcher, a rank's next program waits until all have ended the last") {
  Rig rig;
  rig.Send(0, Arrive{0, 2});
  rig.Send(1, Arrive{1, 2});
  REQUIRE(rig.Heard(0) == "generation 1 a0 b1");
  rig.Send(0, Depart{0, Text("it exited")});
  rig.Send(0, Arrive{0, 2});
  CHECK(rig.Heard(0).empty());
  rig.Send(1, Arrive{1, 2});  // Still the last program, which can't form again.
  CHECK_THAT(rig.Heard(1), Contains("it exited"));

  std::string expected = "generation 2 a0 c1";
  SECTION("it goes on waiting") {}
  SECTION("it dies meanwhile") {
    rig.Send(0, Depart{0, Text("it died")});
    expected = "ABORTED: it died";
  }
  SECTION("its agent goes meanwhile") {
    rig.membership.Disconnect(0, rig.out);
    expected = "";
  }
  rig.Send(1, Depart{1, Text("it exited too")});
  rig.membership.Disconnect(1, rig.out);
  rig.Send(2, Arrive{1, 2});
  CHECK(rig.Heard(2) == expected);
}

TEST_CASE("only the first cause is relayed, and the launcher gets every host's details") {
  Rig rig = Running({});
  rig.Send(1, Report{1, Text("first"), "of b"});
  rig.Send(0, Report{1, Text("second"), "of a"});
  REQUIRE(rig.out.news.size() == 3);
  CHECK(std::get<Failed>(rig.out.news[0]).cause == Text("first"));
  CHECK(std::get<HostDetails>(rig.out.news[2]).details == "of a");
  CHECK(rig.Heard(0) == "failed: first");
}

TEST_CASE("the launcher's word of an exit waits for the agent, which knows what came first") {
  Rig rig = Running({.elastic = GENERATE(false, true)});
  rig.Wait(1s, {0, 1});
  rig.membership.End({1}, ExitOf(1, "b"), /*failed=*/true, rig.out);
  REQUIRE(rig.Heard(0).empty());
  std::string expected = "failed: rank 1 on host b exited with code 1";
  SECTION("an earlier failure") {
    rig.Send(1, Report{1, ExitOf(0, "a")});
    expected = "failed: rank 0 on host a exited with code 1";
  }
  SECTION("an earlier shutdown, which the tree passes on") {
    rig.Send(1,
             Report{.generation = 1, .departure = Failure{Failure::Kind::kRankLeft, {{"a", 0}}}});
    expected = "";
  }
  SECTION("but not if the agent has gone") { rig.membership.Disconnect(1, rig.out); }
  SECTION("and not for ever") {}
  rig.Wait(3s, {0});
  CHECK(rig.Heard(0) == expected);
}

TEST_CASE("the launcher hears of a subset's ranks under its own ids") {
  Job job({}, "nonce");
  Actions out;
  Membership& subset = job.Find("5,3");
  subset.Connect(0, {.name = "a"}, {});
  for (const int worker : {0, 1}) subset.Handle(0, Arrive{worker, 2}, {}, out);
  out = {};
  subset.Handle(0, Report{1, ExitOf(1, "a")}, {}, out);
  CHECK(std::get<Failed>(out.news.at(0)).cause.Blames(3));
}

TEST_CASE("a running generation survives silence and clean exits") {
  Rig rig = Running({});
  rig.Wait(60s, {0});
  rig.Send(1, Goodbye{});
  rig.membership.Disconnect(1, rig.out);
  rig.membership.End({1}, Text("it exited"), false, rig.out);
  CHECK(rig.Heard(0).empty());
}

TEST_CASE("a rendezvous that was itself stopped blames no agent") {
  Rig rig = Running();
  rig.Send(0, Arrive{0});
  rig.Wait(1s, {0, 1});
  rig.now += 60s;
  rig.Wait(2s, {});
  CHECK(rig.Heard(0).empty());
}

TEST_CASE("keys die with their generation") {
  Rig rig = Running();
  rig.Send(0, GetKey{1, "key"});
  rig.Send(1, SetKey{1, "key", "old"});
  CHECK(rig.Heard(0) == "old");
  rig.Send(0, Arrive{0});
  rig.Send(1, Arrive{1});
  rig.Send(1, SetKey{1, "key", "late"});
  rig.Send(0, GetKey{2, "key"});
  rig.Send(0, GetKey{1, "key"});
  CHECK(rig.Heard(0) == "generation 2 a0 b1; no value");
}

TEST_CASE("a new host is announced when all its workers wait, and gets the high ranks") {
  Rig rig = Running();
  rig.membership.Add({2, 3});
  rig.Send(2, Arrive{2});
  rig.Wait(700s, {0, 1, 2});
  CHECK(rig.Heard(0).empty());
  rig.Send(2, Arrive{3});
  CHECK(rig.Heard(0) == "added");
  rig.Send(1, Arrive{1});
  rig.Send(0, Arrive{0});
  CHECK(rig.Heard(2) == "generation 2 a0 b1 c2,3");
}

TEST_CASE("a newcomer that was overtaken ranks behind the one that holds the state") {
  Rig rig = Running();
  rig.membership.Add({2});
  rig.membership.Add({3});
  rig.Send(1, Arrive{3});
  rig.Send(1, Arrive{1});
  rig.Send(0, Arrive{0});
  rig.out = {};
  rig.membership.End({0, 1}, Text("killed"), /*failed=*/true, rig.out);
  rig.Send(2, Arrive{2});
  rig.Send(1, Arrive{3});
  CHECK(rig.Heard(2) == "generation 3 b0 c1");
}

TEST_CASE("a retired worker is waited for, and then refused") {
  Rig rig = Running();
  rig.membership.Retire({0}, rig.out);
  rig.Send(1, Arrive{1});
  CHECK(rig.Heard(1) == "removed");
  rig.Send(0, Arrive{0});
  const Actions actions = rig.out;
  CHECK(rig.Heard(1) == "generation 2 b0");
  rig.out = actions;
  CHECK_THAT(rig.Heard(0), Contains("NOT_FOUND"));
}

TEST_CASE("an elastic job goes on without a host") {
  Rig rig = Running();
  rig.Send(1, Arrive{1});
  SECTION("that has died") { rig.membership.End({0}, Text("killed"), true, rig.out); }
  SECTION("that is silent") { rig.Wait(7s, {1}); }
  SECTION("that never comes back") { rig.Wait(602s, {0, 1}); }
  CHECK_THAT(rig.Heard(1), Contains("failed: ") && Contains("; generation 2 b0"));
  rig.Send(0, Arrive{0});
  CHECK_THAT(rig.Heard(0), Contains("ABORTED"));
}

TEST_CASE("the stall shutdown time also bounds the wait for a worker that is stuck") {
  Rig rig({.elastic = true});
  rig.membership.Add({0, 1});
  rig.Send(0, Arrive{0, 2, {{"HOROVOD_STALL_SHUTDOWN_TIME_SECONDS", "10"}}});
  rig.Wait(20s, {0, 1});  // A slow start is no stall.
  rig.Send(1, Arrive{1, 2});
  REQUIRE(rig.Heard(0) == "generation 1 a0 b1");
  rig.Send(0, Arrive{0});
  rig.Wait(9s, {0, 1});
  CHECK(rig.Heard(0).empty());
  rig.Wait(3s, {0, 1});
  CHECK_THAT(rig.Heard(0), Contains("did not rejoin") && Contains("generation 2 a0"));
}

TEST_CASE("the switch for stall checks means to the rendezvous what it means to an agent") {
  for (const std::string text : {"", "0", "false", "1", "2", "true"}) {
    Policy policy;
    policy.RemindLikeStallWarnings({{"HOROVOD_STALL_CHECK_DISABLE", text}});
    CHECK((policy.reminder == 60s) == (text.empty() || text == "0" || text == "false"));
  }
}

TEST_CASE("a host is dropped when generations keep failing because of it") {
  const auto lifetime = GENERATE(5s, 200s);
  Rig rig = Running();
  for (int failures = 0; failures < 3; ++failures) {
    rig.out = {};
    rig.Wait(lifetime, {0, 1});
    const Failure cause{Failure::Kind::kHostError, {{"b"}}, "no route"};
    for (const AgentId agent : {0, 1}) rig.Send(agent, Report{1 + failures, cause});
    rig.Send(0, Arrive{0});
    rig.Send(1, Arrive{1});
  }
  CHECK_THAT(rig.Heard(0), Catch::EndsWith(lifetime == 5s ? "generation 4 a0" : "4 a0 b1"));
}

TEST_CASE("elastic workers outlive their agent") {
  Rig rig = Running();
  rig.membership.Disconnect(1, rig.out);
  rig.Send(0, Arrive{0});
  rig.Send(2, Arrive{1});
  CHECK(rig.Heard(0) == "failed: the agent on host b has died; generation 2 a0 c1");
}

TEST_CASE("an elastic job is abandoned") {
  SECTION("with too few workers") {
    Rig rig = Running({.elastic = true, .min_size = 2});
    rig.membership.End({1}, Text("killed"), true, rig.out);
    rig.Send(0, Arrive{0});
    rig.Wait(602s, {0});
    CHECK_THAT(rig.Heard(0), Contains("only 1 of the 2 workers needed"));
  }
  SECTION("beyond its reset limit") {
    Rig rig = Running({.elastic = true, .reset_limit = 1});
    for (const int worker : {0, 1, 0, 1}) rig.Send(worker, Arrive{worker});
    CHECK_THAT(rig.Heard(0), Contains("generation 2") && Contains("reset limit of 1"));
  }
  SECTION("when only newcomers are left") {
    Rig rig = Running();
    rig.membership.Add({2});
    rig.Send(2, Arrive{2});
    rig.membership.End({0, 1}, Text("killed"), true, rig.out);
    CHECK_THAT(rig.Heard(2), Contains("no worker that holds the job's state"));
  }
}

TEST_CASE("a worker's end reaches the subsets that it is in, and no others") {
  Job job({}, "nonce");
  Actions out;
  job.End({1}, Text("it exited"), false, out);
  for (const std::string subset : {"0,1", "0,11"}) {
    job.Find(subset).Connect(0, {}, {});
    job.Find(subset).Handle(0, Arrive{0, 2}, {}, out);
  }
  REQUIRE(out.letters.size() == 1);
  CHECK(std::get<Refused>(out.letters[0].notice).reason.message() == "it exited");
}

TEST_CASE("under random events, no worker still runs in one generation when the next forms") {
  int generations = 0;
  for (unsigned seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    Rig rig = Running();
    std::set<int64_t> running = {0, 1};
    std::set<int64_t> waiting;
    int64_t workers = 2;
    for (int step = 0; step < 100; ++step) {
      const auto worker = static_cast<int64_t>(random() % workers);
      const auto choice = random() % 20;
      if (choice == 0) {
        rig.membership.Add({workers++});
      } else if (choice == 1) {
        rig.membership.Retire({worker}, rig.out);
      } else if (choice == 2) {
        running.erase(worker);
        rig.membership.End({worker}, Text("killed"), true, rig.out);
      } else if (waiting.insert(worker).second) {
        running.erase(worker);
        rig.Send(worker % 3, Arrive{worker});
      }
      for (const News& news : std::exchange(rig.out, {}).news) {
        if (!std::holds_alternative<Formed>(news)) continue;
        REQUIRE(running.empty());
        ++generations;
        for (const Host& host : std::get<Formed>(news).generation->hosts) {
          for (const int64_t member : host.workers) {
            REQUIRE(waiting.erase(member) == 1);
            running.insert(member);
          }
        }
      }
    }
  }
  CHECK(generations > 1000);
}

TEST_CASE("one retiring worker stays until a newcomer has arrived with the state") {
  const Variables awaits = {{"HVD_AWAITS_STATE", "1"}};
  Rig rig = Running();
  rig.membership.Retire({0, 1}, rig.out);
  rig.membership.Add({2});
  rig.Send(0, Arrive{0, 2});
  rig.Send(1, Arrive{1, 2});
  CHECK_THAT(rig.Heard(1), Contains("retired"));
  rig.Send(2, Arrive{2, 1});
  CHECK_THAT(rig.Heard(0), Catch::EndsWith("generation 2 a0 c1; removed"));
  // Its sync() was cut short.
  rig.Send(2, Arrive{2, 1, awaits});
  rig.Send(0, Arrive{0, 2});
  CHECK(rig.Heard(0) == "generation 3 a0 c1; removed");
  rig.Send(0, Arrive{0, 2});
  rig.Send(2, Arrive{2, 1});
  CHECK_THAT(rig.Heard(0), Contains("retired"));
}

TEST_CASE("a worker that awaits the state is not rank 0") {
  Rig rig = Running();
  rig.Send(0, Arrive{0, 2, {{"HVD_AWAITS_STATE", "1"}}});
  rig.Send(1, Arrive{1, 2});
  CHECK(rig.Heard(0) == "generation 2 b0 a1");
}

}  // namespace
}  // namespace hvd::rendezvous
