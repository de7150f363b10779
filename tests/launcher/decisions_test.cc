#include <algorithm>
#include <catch2/catch.hpp>
#include <csignal>
#include <functional>
#include <numeric>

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
    Roster roster(1, Backoff{10s, 60s}, seed);
    Clock::time_point now = kStart;
    for (const auto least : {10s, 20s, 40s, 60s, 60s}) {
      for (const int64_t id : roster.Blacklist("a", now)) roster.workers()[id].exited = true;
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

TEST_CASE("ranks follow the workers' ids, and each sees all of the job's GPUs on its host") {
  const auto placed = Place({{7, {"b", {"3"}}}, {2, {"a"}}, {4, {"b", {"1", "3"}}}});
  CHECK(placed.at(2).variables.count("CUDA_VISIBLE_DEVICES") == 0);
  CHECK(placed.at(4).variables.at("HOROVOD_CROSS_RANK") == "1");
  CHECK(placed.at(7).variables == Variables{{"HVD_WORKER_ID", "7"},
                                            {"HOROVOD_HOSTNAME", "b"},
                                            {"HOROVOD_RANK", "2"},
                                            {"HOROVOD_SIZE", "3"},
                                            {"HOROVOD_LOCAL_RANK", "1"},
                                            {"HOROVOD_LOCAL_SIZE", "2"},
                                            {"HOROVOD_CROSS_RANK", "0"},
                                            {"HOROVOD_CROSS_SIZE", "1"},
                                            {"CUDA_VISIBLE_DEVICES", "1,3"}});
}

// In these tests a worker's id is its rank.
Failure Ended(int rank, const std::string& host, int wait_status) {
  return {.kind = Failure::Kind::kRankEnded,
          .suspects = {{host, rank, rank}},
          .wait_status = wait_status};
}
Failure Exited(int rank, const std::string& host, int code) { return Ended(rank, host, code << 8); }
Failure Left(int rank, const std::string& host) {
  return {Failure::Kind::kRankLeft, {{host, rank, rank}}};
}

using NewsItems = std::vector<std::function<void(Incident&)>>;

void RequireInAnyOrder(const NewsItems& news, const std::string& report) {
  std::vector<size_t> order(news.size());
  std::iota(order.begin(), order.end(), 0);
  do {
    Incident incident;
    for (const size_t index : order) news[index](incident);
    CAPTURE(order);
    REQUIRE(incident.Report() == report);
  } while (std::ranges::next_permutation(order).found);
}

TEST_CASE("the report blames the rank that failed, though others exit sooner") {
  RequireInAnyOrder({[](Incident& it) { it.AddFailure(Ended(2, "b", SIGKILL)); },
                     [](Incident& it) {
                       it.AddExit({Exited(0, "a", 1), {"an error"}});
                     },
                     [](Incident& it) {
                       it.AddExit({Ended(2, "b", SIGKILL), {"step 7"}});
                     },
                     [](Incident& it) { it.AddDetails("a", "rank 0: allreduce loss\n"); }},
                    "rank 2 on host b was killed by SIGKILL (code 137)\n"
                    "  On host a:\n"
                    "    rank 0: allreduce loss\n"
                    "  Last output of rank 2:\n"
                    "    step 7");
}

TEST_CASE("the report blames the rank that the others were told of, whatever they print") {
  Incident incident;
  incident.AddExit({Exited(1, "a", 1), {"saving a checkpoint"}});
  incident.AddExit({Exited(12, "b", 3), {"HorovodInternalError: rank 1 on host a"}});
  SECTION("after a shutdown") { incident.AddDeparture(Left(12, "b")); }
  SECTION("after a failure") { incident.AddFailure(Ended(12, "b", Failure::kUnknownStatus)); }
  CHECK_THAT(incident.Report(), Catch::StartsWith("rank 12 on host b exited with code 3\n  Last"));
}

TEST_CASE("the report blames the rank that left first, in whatever order the news comes") {
  NewsItems news = {[](Incident& it) { it.AddDeparture(Left(1, "a")); },
                    [](Incident& it) {
                      it.AddExit({Exited(0, "a", 1), {"stopping"}});
                    },
                    [](Incident& it) {
                      it.AddTold(0);
                      it.AddFailure(Exited(0, "a", 1));
                    },
                    [](Incident& it) { it.AddCleanExit({Exited(2, "b", 0)}); },
                    [](Incident& it) {
                      it.AddStopped({Ended(3, "b", SIGTERM), {"step 7"}});
                    }};
  std::string cause;
  SECTION("and failed") {
    cause = "rank 1 on host a exited with code 1";
    news.emplace_back([](Incident& it) { it.AddExit({Exited(1, "a", 1), {"last words"}}); });
  }
  SECTION("without failing") {
    cause = "rank 1 on host a exited with code 0 before the others were done";
    news.emplace_back([](Incident& it) { it.AddCleanExit({Exited(1, "a", 0), {"last words"}}); });
  }
  SECTION("and was too slow to exit") {
    cause = "Horovod has been shut down, because rank 1 on host a has exited or called shutdown()";
    news.emplace_back([](Incident& it) {
      it.AddStopped({Ended(1, "a", SIGTERM), {"last words"}});
    });
  }
  RequireInAnyOrder(news, cause + "\n  Last output of rank 1:\n    last words");
}

TEST_CASE("the report blames a rank that fails by itself after another has finished") {
  RequireInAnyOrder({[](Incident& it) { it.AddDeparture(Left(1, "a")); },
                     [](Incident& it) { it.AddCleanExit({Exited(1, "a", 0)}); },
                     [](Incident& it) { it.AddExit({Exited(0, "a", 1)}); }},
                    "rank 0 on host a exited with code 1");
}

TEST_CASE("the report puts a rank that left before a failure that was heard of sooner") {
  Incident incident;
  incident.AddFailure({Failure::Kind::kAgentDied, {{"b"}}});
  incident.AddExit({Exited(1, "a", 1)});
  incident.AddDeparture(Left(1, "a"));
  CHECK(incident.Report() ==
        "rank 1 on host a exited with code 1\n"
        "  Then: the agent on host b has died");
}

TEST_CASE("the report does not blame a rank that shut down for a reset") {
  RequireInAnyOrder(
      {[](Incident& it) { it.AddDeparture(Left(0, "a")); }, [](Incident& it) { it.AddReturn(0); },
       [](Incident& it) {
         it.AddExit({Exited(0, "a", 1), {"stopping"}});
       },
       [](Incident& it) { it.AddExit({Exited(1, "b", 3)}); },
       [](Incident& it) { it.AddFailure(Exited(1, "b", 3)); }},
      "rank 1 on host b exited with code 3");
}

TEST_CASE("the report names a rank that did not survive the error of another's reset") {
  Incident incident;
  incident.AddDeparture(Left(0, "a"));
  incident.AddReturn(0);
  incident.AddTold(1);
  incident.AddExit({Exited(1, "b", 1)});
  incident.AddCause({.kind = Failure::Kind::kJobNotViable, .details = "too few are left"});
  CHECK(incident.Report() == "rank 1 on host b exited with code 1\n  Then: too few are left");
}

TEST_CASE("the report blames no rank for a lost host") {
  const Failure silence{.kind = Failure::Kind::kHostSilent, .suspects = {{"b"}}, .amount = 4};
  RequireInAnyOrder({[&](Incident& it) { it.AddFailure(silence); },
                     [](Incident& it) {
                       it.AddExit({Exited(0, "a", 1), {"an error"}});
                     }},
                    "host b has been silent for 4 s");
}

}  // namespace
}  // namespace hvd::launcher
