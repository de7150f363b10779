#include "daemon/autotune/tuner.h"

#include <catch2/catch.hpp>
#include <cmath>
#include <functional>
#include <random>

namespace hvd {
namespace {

TunerOptions Options() {
  TunerOptions options{.initial = {1 << 12, 1 << 12, 1 << 12}};
  for (int bit = 10; bit <= 18; ++bit) {
    for (auto& choices : options.choices) choices.push_back(1 << bit);
  }
  return options;
}

struct Outcome {
  Tuning tuning;
  std::string log;
  int steps = 0;
};

// Steps of three collectives of 1,000 bytes each.
Outcome Tune(const TunerOptions& options, const std::function<double(const Tuning&)>& step_micros) {
  Tuner tuner(options);
  Outcome outcome;
  for (int64_t now = 0; !tuner.done(); ++outcome.steps) {
    for (uint64_t key = 0; key < 3; ++key) {
      outcome.log += tuner.Scheduled(key, 1000, now).value_or("");
    }
    now += std::llround(1000 * step_micros(tuner.current()));
  }
  outcome.tuning = tuner.current();
  return outcome;
}

TEST_CASE("the search ends near the best settings despite noise") {
  std::mt19937 random(GENERATE(range(0, 10)));
  Tuning best;
  for (int64_t& value : best) value = 1 << (10 + random() % 9);
  const auto micros = [&](const Tuning& tuning) {
    double time = 1000;
    for (int i = 0; i < 3; ++i) time += 20 * std::pow(std::log2(tuning[i]) - std::log2(best[i]), 2);
    return time;
  };
  const auto noisy = [&](const Tuning& tuning) {
    return micros(tuning) * (random() % 10 == 0 ? 5 : 1 + random() % 100 / 2000.0);
  };
  CHECK(micros(Tune(Options(), noisy).tuning) <= 1150);
}

TEST_CASE("without a gain the initial settings stay, after the stated number of steps") {
  const Outcome outcome = Tune(Options(), [](const Tuning&) { return 1000; });
  CHECK(outcome.tuning == Options().initial);
  CHECK(outcome.steps == (3 + 20) * 11 + 1);
  CHECK(std::ranges::count(outcome.log, '\n') == 21);
  CHECK_THAT(outcome.log, Catch::StartsWith("1,4096,4096,4096,3\n") &&
                              Catch::EndsWith("best,4096,4096,4096,3\n"));
}

TEST_CASE("a setting without choices is left alone, whatever the other options are") {
  TunerOptions options = Options();
  options.choices[1].clear();
  options.max_samples = GENERATE(0, 3, 4, 100);
  options.steps_per_sample = GENERATE(0, 2);
  options.noise = GENERATE(0, 1);
  const Outcome outcome = Tune(options, [](const Tuning& tuning) {
    REQUIRE(tuning[1] == 4096);
    return 1e9 / tuning[0];
  });
  CHECK((outcome.tuning[0] > 4096) == (options.max_samples >= 4));
}

}  // namespace
}  // namespace hvd
