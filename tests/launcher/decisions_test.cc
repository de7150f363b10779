#include <algorithm>
#include <array>
#include <catch2/catch.hpp>
#include <functional>

#include "launcher/job/incident.h"
#include "launcher/job/roster.h"

namespace hvd::launcher {
namespace {

using namespace std::chrono_literals;
using Batches = std::vector<WorkerIds>;

constexpr Clock::time_point kStart;

TEST_CASE("the roster fills hosts in order, and retires the youngest") {
  Roster roster(4, std::nullopt, 1);
  CHECK(roster.Fit({{"a", 3}, {"b", 3}}, {}, kStart).added == Batches{{0, 1, 2}, {3}});
  const Roster::Change change = roster.Fit({{"a", 1}, {"b", 3}}, {}, kStart);
  CHECK(change.retired == WorkerIds{1, 2});
  CHECK(change.added == Batches{{4, 5}});
  CHECK(roster.workers()[5].placement["HOROVOD_RANK"] == "3");
  CHECK(roster.workers()[5].placement["HOROVOD_LOCAL_RANK"] == "2");
}

TEST_CASE("a slot is free only when its retired worker has exited") {
  Roster roster(9, std::nullopt, 1);
  roster.Fit({{"a", 2}}, {}, kStart);
  roster.Fit({{"a", 1}}, {}, kStart);
  CHECK(roster.Fit({{"a", 2}}, {}, kStart).added.empty());
  roster.workers()[1].exited = true;
  CHECK(roster.Fit({{"a", 2}}, {"a"}, kStart).added.empty());
  CHECK(roster.Fit({{"a", 2}}, {}, kStart).added == Batches{{2}});
}

TEST_CASE("a cooldown doubles up to its limit, and without one a host never returns") {
  const HostList hosts = {{"a", 1}};
  for (unsigned seed = 1; seed < 20; ++seed) {
    Roster roster(1, Cooldown{10s, 60s}, seed);
    Clock::time_point now = kStart;
    for (const auto least : {10s, 20s, 40s, 60s, 60s}) {
      roster.Blacklist("a", now);
      REQUIRE(roster.Fit(hosts, {}, now + least - 1ms).added.empty());
      now += std::min(least + 10s, 60s);
      REQUIRE(roster.Fit(hosts, {}, now).added.size() == 1);
    }
  }
  Roster roster(1, std::nullopt, 1);
  roster.Blacklist("a", kStart);
  CHECK(roster.Fit(hosts, {}, kStart + 10000h).added.empty());
}

TEST_CASE("a host that has left returns only after it was off the list") {
  Roster roster(9, std::nullopt, 1);
  roster.Fit({{"a", 1}}, {}, kStart);
  roster.Leave("a");
  CHECK(roster.Fit({{"a", 1}}, {}, kStart).retired == WorkerIds{0});
  roster.workers()[0].exited = true;
  CHECK(roster.Fit({{"a", 1}}, {}, kStart).added.empty());
  roster.Fit({}, {}, kStart);
  CHECK(roster.Fit({{"a", 1}}, {}, kStart).added == Batches{{1}});
}

TEST_CASE("the report blames the rank that failed, though others exit sooner") {
  Incident incident;
  incident.AddCause("rank 2 on host b was killed by SIGKILL");
  incident.AddExit(0, "rank 0 on host a exited with code 1", {"HorovodInternalError: rank 2"});
  incident.AddExit(2, "rank 2 on host b was killed by SIGKILL (code 137)", {"step 7"});
  incident.AddDetails("a", "rank 0: allreduce loss\n");
  CHECK(incident.Report() ==
        "the job failed: rank 2 on host b was killed by SIGKILL (code 137)\n"
        "  On host a:\n"
        "    rank 0: allreduce loss\n"
        "  Last output of rank 2:\n"
        "    step 7");
}

TEST_CASE("the report blames the rank that the others were told of, whatever they print") {
  Incident incident;
  incident.AddExit(1, "rank 1 on host a exited with code 1", {"saving a checkpoint"});
  incident.AddExit(12, "rank 12 on host b exited with code 3", {});
  SECTION("after a shutdown") { incident.AddShutdown("shut down, because rank 12 on host b left"); }
  SECTION("after a failure") { incident.AddFailure("rank 12 on host b exited"); }
  CHECK(incident.Report() == "the job failed: rank 12 on host b exited with code 3");
}

TEST_CASE("the report blames the rank that left first, in whatever order the news comes") {
  const std::string told = "shut down, because rank 1 on host a left";
  const std::string victim = "rank 0 on host a exited with code 1";
  std::vector<std::function<void(Incident&)>> news = {
      [&](Incident& it) { it.AddShutdown(told); },
      [&](Incident& it) { it.AddExit(0, victim, {"stopping: " + told}); },
      [&](Incident& it) { it.AddFailure(victim); },
      [](Incident& it) { it.AddCleanExit(2, "rank 2 on host b exited with code 0", {}); },
      [](Incident& it) { it.AddStopped(3, {"step 7"}); }};
  std::string cause;
  SECTION("and failed") {
    cause = "rank 1 on host a exited with code 1";
    news.emplace_back([&](Incident& it) { it.AddExit(1, cause, {"last words"}); });
  }
  SECTION("without failing") {
    cause = "rank 1 on host a exited before the others were done";
    news.emplace_back(
        [](Incident& it) { it.AddCleanExit(1, "rank 1 on host a exited", {"last words"}); });
  }
  SECTION("and was too slow to exit") {
    cause = told;
    news.emplace_back([](Incident& it) { it.AddStopped(1, {"last words"}); });
  }
  std::array order = {0, 1, 2, 3, 4, 5};
  do {
    Incident incident;
    for (const int index : order) news[index](incident);
    CAPTURE(order);
    REQUIRE(incident.Report() ==
            "the job failed: " + cause + "\n  Last output of rank 1:\n    last words");
  } while (std::ranges::next_permutation(order).found);
}

TEST_CASE("the report puts a rank that left before a failure that was heard of sooner") {
  Incident incident;
  incident.AddFailure("the agent on host b has died");
  incident.AddExit(1, "rank 1 on host a exited with code 1", {});
  incident.AddShutdown("shut down, because rank 1 on host a left");
  CHECK(incident.Report() ==
        "the job failed: rank 1 on host a exited with code 1\n"
        "  Then: the agent on host b has died");
}

TEST_CASE("the report does not blame a rank that shut down for a reset") {
  const std::string victim = "rank 0 on host a exited with code 1";
  const std::string culprit = "rank 1 on host b exited with code 3";
  const std::vector<std::function<void(Incident&)>> news = {
      [](Incident& it) { it.AddShutdown("shut down, because rank 0 on host a left"); },
      [](Incident& it) { it.AddReturn(0); },
      [&](Incident& it) { it.AddExit(0, victim, {"stopping: " + culprit}); },
      [&](Incident& it) { it.AddExit(1, culprit, {}); },
      [&](Incident& it) { it.AddFailure(culprit); }};
  std::array order = {0, 1, 2, 3, 4};
  do {
    Incident incident;
    for (const int index : order) news[index](incident);
    CAPTURE(order);
    REQUIRE(incident.Report() == "the job failed: " + culprit);
  } while (std::ranges::next_permutation(order).found);
}

TEST_CASE("the report blames no rank for a lost host") {
  Incident incident;
  incident.AddCause("host b is silent");
  incident.AddExit(0, "rank 0 on host a exited with code 1", {"HorovodInternalError: host b"});
  CHECK(incident.Report() == "the job failed: host b is silent");
}

}  // namespace
}  // namespace hvd::launcher
