#include <sys/resource.h>

#include <catch2/catch.hpp>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>
#include <random>

#include "daemon/timeline/clock_offset.h"
#include "daemon/timeline/collator.h"
#include "daemon/timeline/file.h"

namespace hvd {
namespace {

using nlohmann::json;

TimelineRecord Allreduce(const std::string& name, int host = 0) {
  return {.host = host,
          .name = "allreduce." + name,
          .tensor_count = 1,
          .first_tensor = {DType::kFloat32, {2, 3}},
          .ready = {{0, 12'000}, {1, 13'000}},
          .scheduled = 15'000,
          .starts_batch = true,
          .activities = {{Activity::Type::kGloo, 19'000}}};
}

json EventsOf(const std::vector<TimelineRecord>& records, bool mark_cycles = false) {
  Trace trace({.origin = 10'000, .mark_cycles = mark_cycles, .host_names = {"a", "b\""}});
  std::string text = "[" + trace.Header();
  for (const TimelineRecord& record : records) trace.Append(record, text);
  return json::parse(text + "]");
}

std::string Outline(const json& events) {
  std::string outline;
  for (const json& event : events) {
    if (event["ph"] == "M") continue;
    outline += event.value("name", "end") + "@" + event["ts"].dump() + " ";
  }
  return outline;
}

std::string ScratchPath() {
  return std::filesystem::temp_directory_path() / ("timeline-" + std::to_string(getpid()));
}

TEST_CASE("a collective is a negotiation and an operation") {
  const json events = EventsOf({Allreduce("x")}, /*mark_cycles=*/true);
  CHECK(Outline(events) ==
        "NEGOTIATE_ALLREDUCE@2.0 0@2.01 1@3.0 end@5.0 CYCLE_START@5.01 ALLREDUCE@5.02 "
        "GLOO_ALLREDUCE@5.03 "
        "end@9.0 end@9.01 ");
  CHECK(events[1]["args"]["name"] == "allreduce.x");
  CHECK(events.back()["args"] == json{{"dtype", "float32"}, {"shape", "[2, 3]"}, {"tensors", 1}});
}

TEST_CASE("a collective that never ran has only its negotiation") {
  TimelineRecord record = Allreduce("x");
  record.activities.clear();
  CHECK(Outline(EventsOf({record})) == "NEGOTIATE_ALLREDUCE@2.0 0@2.01 1@3.0 end@5.0 ");
}

TEST_CASE("time always advances within a row, and rows are independent") {
  const json events = EventsOf({Allreduce("x"), Allreduce("x"), Allreduce("x", 1)});
  const std::string usual = Outline(EventsOf({Allreduce("x")}));
  CHECK(Outline(events) == usual +
                               "NEGOTIATE_ALLREDUCE@9.02 0@9.03 1@9.04 end@9.05 ALLREDUCE@9.06 "
                               "GLOO_ALLREDUCE@9.07 end@9.08 end@9.09 " +
                               usual);
}

TEST_CASE("names stay text") {
  for (const std::string name : {"\"},{\"ph\":\"B", "a\\", "line\nbreak\x01", "größe 大"}) {
    CHECK(EventsOf({Allreduce(name)})[1]["args"]["name"] == "allreduce." + name);
  }
  CHECK(EventsOf({Allreduce("a\xff")})[1]["args"]["name"] == "allreduce.a\uFFFD");
}

TEST_CASE("a file that can't grow stays valid, and says so once") {
  const std::string path = ScratchPath();
  std::signal(SIGXFSZ, SIG_IGN);
  rlimit before{};
  getrlimit(RLIMIT_FSIZE, &before);
  const rlimit small{5000, before.rlim_max};
  std::vector<std::string> warnings;
  {
    auto file = TimelineFile::Create(path, {}, [&](auto& text) { warnings.push_back(text); });
    REQUIRE(file.ok());
    CHECK(json::parse(std::ifstream(path)).size() == 1);
    setrlimit(RLIMIT_FSIZE, &small);
    for (int i = 0; i < 100; ++i) (*file)->Add({Allreduce("x")});
  }
  setrlimit(RLIMIT_FSIZE, &before);
  REQUIRE(warnings.size() == 1);
  CHECK_THAT(warnings[0], Catch::Contains(path + ": File too large"));
  CHECK(json::parse(std::ifstream(path)).is_array());
  std::filesystem::remove(path);
}

TEST_CASE("closing a file writes all that was added") {
  const std::string path = ScratchPath();
  {
    auto file = TimelineFile::Create(path, {}, nullptr);
    for (int i = 0; i < 100; ++i) (*file)->Add({Allreduce("x"), Allreduce("y")});
  }
  CHECK(json::parse(std::ifstream(path)).size() == 1 + 2 * 2 + 200 * 8);
  std::filesystem::remove(path);
  CHECK_THAT(TimelineFile::Create(path + "/x", {}, nullptr).status().ToString(),
             Catch::Contains(path + "/x: No such file"));
}

TEST_CASE("reports are paired by their times, though a rank lags or has joined") {
  Collator collator(0, Activity::Type::kGloo);
  const auto report = [&](int rank, int64_t submitted, int64_t finished) {
    collator.Add(rank, {.name = "x",
                        .members_here = 2,
                        .submitted = submitted,
                        .scheduled = finished - 1,
                        .finished = finished});
  };
  for (const int64_t use : {100, 200, 300}) report(0, use, use + 50);
  CHECK(collator.Take(0).empty());
  report(1, 110, 205);
  report(1, 290, 360);
  const std::vector<TimelineRecord> both = collator.Take(0);
  REQUIRE(both.size() == 2);
  CHECK(both[0].activities.back().end == 205);
  CHECK(both[1].ready.front().rank == 1);
  const std::vector<TimelineRecord> alone = collator.Take(1000);
  REQUIRE(alone.size() == 1);
  CHECK(alone[0].scheduled == 249);
  CHECK(collator.Take(1000).empty());
}

TEST_CASE("the offset follows a drifting clock through one-sided congestion") {
  std::mt19937 random(1);
  const auto theirs = [](int64_t time) { return 7'000'000'000'000 + time + time / 20'000; };
  ClockOffset clock;
  int64_t worst = 0;
  for (int64_t probe = 0; probe < 10'000; ++probe) {
    const int64_t asked = probe * 250'000'000;
    const int64_t queued = probe % 4 == 0 ? 0 : random() % 20'000'000;
    const int64_t read = asked + 50'000 + queued;
    clock.Add(asked, theirs(read), read + 50'000);
    worst = std::max(worst, std::abs(read + clock.offset() - theirs(read)));
  }
  CHECK(worst < 150'000);
}

}  // namespace
}  // namespace hvd
