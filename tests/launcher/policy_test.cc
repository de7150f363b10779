#include "launcher/job/policy.h"

#include <catch2/catch.hpp>
#include <csignal>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "tests/launcher/job_simulation.h"

namespace hvd::launcher {
namespace {

using namespace std::chrono_literals;

constexpr unsigned kSeeds = 700;  // For each kind of job.

TEST_CASE("every simulated job ends as it should, and blames only what failed") {
  const JobKind kind = GENERATE(JobKind::kStatic, JobKind::kElastic, JobKind::kOffered);
  JobHistory total;
  std::map<int, int> exit_codes;
  for (unsigned seed = 0; seed < kSeeds; ++seed) {
    const JobHistory history = SimulateJob(kind, seed);
    CAPTURE(kind, seed);
    if (!history.violation.empty()) FAIL(history.violation);
    total.faults += history.faults;
    total.evictions += history.evictions;
    ++exit_codes[history.exit_code];
  }
  CHECK(total.faults > kSeeds / 2);
  CHECK(exit_codes.size() == (kind == JobKind::kStatic ? 3 : 1));
  if (kind == JobKind::kElastic) CHECK(total.evictions > kSeeds / 10);
}

// A policy whose hosts answer at once. Its other actions come out as text.
struct Rig {
  explicit Rig(const PolicyOptions& options) : policy(options, now) {}

  std::string After(Clock::duration time, const std::vector<Event>& events = {}) {
    now += time;
    for (const Event& event : events) policy.Handle(event, now);
    std::vector<std::string> done;
    policy.Advance(now, [&](const Action& action) {
      std::visit(
          rendezvous::Cases{
              [&](const action::OpenHost& it) { policy.Handle(event::HostReady{it.host}, now); },
              [&](const action::CloseHost& it) {
                done.push_back("close " + it.host);
                policy.Handle(event::HostClosed{it.host}, now);
              },
              [&](const action::StartWorkers& it) {
                done.push_back("start " + absl::StrJoin(it.workers, ","));
              },
              [&](const action::StopWorkers& it) {
                done.push_back("stop " + absl::StrJoin(it.workers, ","));
              },
              [&](const action::SeatSpares& it) {
                done.push_back("seat " + absl::StrJoin(it.workers, ","));
              },
              [&](const action::Want& it) { done.push_back(absl::StrCat("want ", it.count)); },
              [](const auto&) {}},
          action);
    });
    return absl::StrJoin(done, "; ");
  }

  Clock::time_point now;
  JobPolicy policy;
};

TEST_CASE("survivors get their grace, which the time scale shortens") {
  const double scale = GENERATE(1.0, 0.25);
  Rig rig({.hosts = {{"a", 2}}, .size = 2, .min_size = 2, .max_size = 2, .time_scale = scale});
  REQUIRE(rig.After(0s) == "start 0,1");
  const auto generation = std::make_shared<Generation>(Generation{.number = 1});
  CHECK(rig.After(0s, {rendezvous::Formed{generation}, event::Exited{1, SIGKILL}}).empty());
  CHECK(rig.After(std::chrono::milliseconds(static_cast<int>(5000 * scale)) - 1ms).empty());
  CHECK(rig.After(1ms) == "close a");
  CHECK(rig.policy.exit_code() == kJobFailed);
}

TEST_CASE("an offered worker that dies is replaced after the back-off, and its neighbours stay") {
  Rig rig({.source = PolicyOptions::Source::kOffers,
           .elastic = true,
           .max_size = 2,
           .backoff = Backoff{10s, 10s}});
  REQUIRE(rig.After(0s) == "want 2");
  REQUIRE(rig.After(0s, {event::Offered{{{"a"}, {"a"}}}}) == "want 0; start 0,1");
  CHECK(rig.After(1s, {event::Exited{0, Failure::kUnknownStatus}}) == "stop 0; want 0");
  CHECK(rig.After(9s).empty());
  CHECK(rig.After(1s) == "want 1");
  CHECK(rig.After(0s, {event::Offered{{{"a"}}}}) == "want 0; start 2");
  CHECK(rig.policy.workers().at(2).placement.at("HOROVOD_RANK") == "1");
}

TEST_CASE("an offered worker that comes late is a newcomer, and may die once there is a result") {
  Rig rig({.source = PolicyOptions::Source::kOffers, .elastic = true, .max_size = 2});
  rig.After(0s, {event::Offered{{{"a"}}}});
  rig.After(1s, {event::Offered{{{"b"}}}});
  CHECK(rig.policy.workers().at(0).placement.at("HVD_NEWCOMER") == "0");
  CHECK(rig.policy.workers().at(1).placement.at("HVD_NEWCOMER") == "1");
  rig.After(1s, {event::Exited{0, 0}, event::Exited{1, Failure::kUnknownStatus}});
  CHECK(rig.policy.exit_code() == 0);
}

// Workers 0 and 1 run on host a, and 2 on host b. All hold the state.
Rig Training(PolicyOptions options) {
  options.hosts = {{"a", 2}, {"b", 1}};
  options.size = options.max_size = 3;
  Rig rig(options);
  rig.After(0s);
  const auto generation = std::make_shared<Generation>(
      Generation{.number = 1,
                 .hosts = {{.name = "a", .workers = {0, 1}, .ranks = {0, 1}},
                           {.name = "b", .workers = {2}, .ranks = {2}}}});
  rig.After(0s, {rendezvous::Formed{generation}, event::HoldsState{0}, event::HoldsState{1},
                 event::HoldsState{2}});
  return rig;
}

TEST_CASE("a spare takes a dead rank's slot, and the next loads only after the recovery") {
  Rig rig = Training({.min_size = 3, .max_restarts = 1, .spares = 1});
  CHECK(rig.After(0s, {event::Exited{0, SIGKILL}}) == "stop 0; seat 3");
  CHECK(rig.policy.workers().at(3).placement.at("HVD_LOCAL_RANK") == "0");
  CHECK(rig.After(0s, {event::HoldsState{3}}) == "start 5");
}

TEST_CASE("a replacement that dies before it has joined takes a restart of its own") {
  Rig rig = Training({.elastic = true, .max_restarts = 2});
  CHECK(rig.After(0s, {event::Exited{0, SIGKILL}}) == "stop 0; start 3");
  CHECK(rig.After(0s, {event::Exited{3, SIGKILL}}) == "stop 3; start 4");
  CHECK(rig.After(0s, {event::Exited{4, SIGKILL}}) == "close a");
}

TEST_CASE("a worker that is leaving does not make the last holders dispensable") {
  Rig rig = Training({.elastic = true});
  rig.After(0s, {event::HostPreempted{"b"}});
  CHECK(rig.After(0s, {event::Exited{0, SIGKILL}}) == "stop 0");
  CHECK(rig.policy.workers().at(1).active());
}

TEST_CASE("an exception is no bug if the program has caught it") {
  const bool caught = GENERATE(false, true);
  Rig rig = Training({.elastic = true, .max_restarts = 1});
  for (const int64_t id : {1, 2}) {
    rig.After(0s, {event::Raised{id, "same"}});
    if (caught) rig.After(0s, {event::HoldsState{id}});
    rig.After(0s, {event::Exited{id, 1 << 8}});
  }
  rig.After(10s);
  CHECK(rig.policy.exit_code().has_value() == !caught);
  CHECK(rig.policy.restarts_left() == (caught ? 1 : 0));
}

TEST_CASE("a straggler stays if the program's process sets need it") {
  const int needed = GENERATE(2, 3);
  Rig rig = Training({.elastic = true});
  rig.After(0s, {event::Slow{.worker = 1, .ranks_needed = needed}});
  CHECK(rig.policy.workers().at(1).active() == (needed == 3));
}

TEST_CASE("a job that never gets its slots fails at the elastic timeout") {
  Rig rig({.source = PolicyOptions::Source::kDiscovery, .elastic = true, .size = 2, .max_size = 2});
  CHECK(rig.After(599s, {event::Discovered{HostList{{"a", 1}}}}).empty());
  CHECK_FALSE(rig.policy.exit_code());
  rig.After(1s);
  CHECK(rig.policy.exit_code() == kJobFailed);
  CHECK_THAT(rig.policy.incident().Report(), Catch::StartsWith("only 1 of the 2 slots"));
}

}  // namespace
}  // namespace hvd::launcher
