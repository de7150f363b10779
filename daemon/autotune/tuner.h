// Searches for the settings under which a job moves most bytes in a given time. A pure state
// machine: it is told of each collective that is scheduled, and says what to try next.
//
// A training step ends when a collective comes for the second time. A sample is the rate over
// several steps. It leaves out the first step, which the previous settings still affect. After the
// warm-up the tuner samples the initial settings, and then wherever a Gaussian process expects the
// greatest improvement. The last two samples repeat the initial settings and the favourite (the
// best found), since the best of many noisy samples is usually a lucky one. The favourite must win
// again.
#ifndef HVD_DAEMON_AUTOTUNE_TUNER_H_
#define HVD_DAEMON_AUTOTUNE_TUNER_H_

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "daemon/autotune/gaussian_process.h"

namespace hvd {

enum TunedSetting : uint8_t { kFusionBytes, kChunkBytes, kTreeThresholdBytes };
using Tuning = std::array<int64_t, 3>;

struct TunerOptions {
  Tuning initial{};
  // For each setting the values to try, ascending. A setting with none is not tuned.
  std::array<std::vector<int64_t>, 3> choices;
  int warmup_samples = 3;
  int steps_per_sample = 10;
  int max_samples = 20;
  double noise = 0.8;
};

class Tuner {
 public:
  // The search is cubic in the samples, and runs on the agent's main thread.
  static constexpr int kMostSamples = 200;
  static constexpr char kLogHeader[] =
      "sample,fusion_threshold_bytes,chunk_bytes,tree_threshold_bytes,score\n";

  explicit Tuner(TunerOptions options);

  // `key` is the same for a collective in every step. Returns lines for the log if a sample has
  // ended, and then current() may have changed.
  std::optional<std::string> Scheduled(uint64_t key, int64_t bytes, int64_t nanoseconds);

  const Tuning& current() const { return current_; }
  bool done() const { return done_; }

 private:
  struct Sample {
    Tuning tuning;
    double score;  // Bytes per microsecond.
  };

  struct Step {
    int64_t bytes = 0, nanoseconds = 0;
  };

  static double ScoreOf(std::span<Step> steps);
  std::string EndSample(double score);
  GaussianProcess::Point PointOf(const Tuning& tuning) const;
  GaussianProcess Fit() const;
  Tuning Favourite(const GaussianProcess& process) const;
  Tuning MostPromising() const;

  TunerOptions options_;
  std::vector<Tuning> candidates_;
  Tuning current_;
  bool done_ = false;

  absl::flat_hash_set<uint64_t> seen_in_step_;
  int64_t step_start_ = 0;
  int64_t step_bytes_ = 0;
  std::vector<Step> steps_;
  int warmups_ = 0;
  std::vector<Sample> samples_;
};

}  // namespace hvd

#endif  // HVD_DAEMON_AUTOTUNE_TUNER_H_
