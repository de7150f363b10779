#include "daemon/autotune/tuner.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace hvd {
namespace {

// A job whose names never repeat has steps of this many collectives.
constexpr size_t kLongestStep = 1 << 16;
// The favourite must beat the initial settings by this factor. A smaller gain may be noise.
constexpr double kLeastGain = 1.02;

std::string LogLine(const absl::AlphaNum& label, const Tuning& tuning, double score) {
  return absl::StrCat(label, ",", absl::StrJoin(tuning, ","), ",", score, "\n");
}

// Unlike std::ranges::max, rates each item once.
template <typename Items, typename Rate>
const auto& Best(const Items& items, const Rate& rate) {
  std::vector<double> rates(items.size());
  std::ranges::transform(items, rates.begin(), rate);
  return items[std::ranges::max_element(rates) - rates.begin()];
}

}  // namespace

Tuner::Tuner(TunerOptions options)
    : options_(std::move(options)), candidates_{options_.initial}, current_(options_.initial) {
  options_.steps_per_sample = std::max(1, options_.steps_per_sample);
  for (size_t axis = 0; axis < current_.size(); ++axis) {
    if (options_.choices[axis].empty()) continue;
    for (Tuning tuning : std::exchange(candidates_, {})) {
      for (const int64_t value : options_.choices[axis]) {
        tuning[axis] = value;
        candidates_.push_back(tuning);
      }
    }
  }
  // A search needs four samples: the initial settings, one candidate, and a repeat of both.
  const bool searches = options_.max_samples >= 4 && candidates_.size() > 1;
  options_.max_samples = searches ? std::min(options_.max_samples, kMostSamples) : 1;
}

std::optional<std::string> Tuner::Scheduled(uint64_t key, int64_t bytes, int64_t nanoseconds) {
  if (done_) return std::nullopt;
  if (seen_in_step_.empty()) step_start_ = nanoseconds;
  if (seen_in_step_.size() < kLongestStep && seen_in_step_.insert(key).second) {
    step_bytes_ += bytes;
    return std::nullopt;
  }
  steps_.push_back({step_bytes_, std::max<int64_t>(1, nanoseconds - step_start_)});
  seen_in_step_ = {key};
  step_start_ = nanoseconds;
  step_bytes_ = bytes;
  if (std::ssize(steps_) <= options_.steps_per_sample) return std::nullopt;

  std::vector<Step> steps = std::exchange(steps_, {});
  if (warmups_ >= options_.warmup_samples) return EndSample(ScoreOf(std::span(steps).subspan(1)));
  ++warmups_;
  return std::nullopt;
}

// The median ignores a step that was delayed, but is valid only if all steps move the same bytes.
double Tuner::ScoreOf(std::span<Step> steps) {
  std::ranges::sort(steps, {}, &Step::nanoseconds);
  if (std::ranges::count(steps, steps[0].bytes, &Step::bytes) == std::ssize(steps)) {
    steps = steps.subspan(steps.size() / 2, 1);
  }
  Step total;
  for (const Step& step : steps) {
    total = {total.bytes + step.bytes, total.nanoseconds + step.nanoseconds};
  }
  return 1000 * static_cast<double>(total.bytes) / static_cast<double>(total.nanoseconds);
}

std::string Tuner::EndSample(double score) {
  samples_.push_back({current_, score});
  std::string lines = LogLine(samples_.size(), current_, score);
  const int64_t left = options_.max_samples - std::ssize(samples_);
  if (left > 2) {
    current_ = MostPromising();
  } else if (left > 0) {
    current_ = left == 2 ? options_.initial : Favourite(Fit());
  } else {
    const Sample& initial = samples_[samples_.size() > 1 ? samples_.size() - 2 : 0];
    const Sample& winner = score > initial.score * kLeastGain ? samples_.back() : initial;
    current_ = winner.tuning;
    done_ = true;
    lines += LogLine("best", current_, winner.score);
  }
  return lines;
}

GaussianProcess::Point Tuner::PointOf(const Tuning& tuning) const {
  GaussianProcess::Point point;
  const auto scale = [](int64_t bytes) { return std::log1p(static_cast<double>(bytes)); };
  for (size_t axis = 0; axis < tuning.size(); ++axis) {
    const std::vector<int64_t>& choices = options_.choices[axis];
    if (choices.size() < 2) continue;
    const double low = scale(choices.front());
    point.push_back((scale(tuning[axis]) - low) / (scale(choices.back()) - low));
  }
  return point;
}

GaussianProcess Tuner::Fit() const {
  std::vector<GaussianProcess::Point> points;
  std::vector<double> scores;
  for (const Sample& sample : samples_) {
    points.push_back(PointOf(sample.tuning));
    scores.push_back(sample.score);
  }
  return {std::move(points), std::move(scores), options_.noise};
}

Tuning Tuner::Favourite(const GaussianProcess& process) const {
  const auto mean = [&](const Sample& sample) { return process.At(PointOf(sample.tuning)).mean; };
  return Best(samples_, mean).tuning;
}

Tuning Tuner::MostPromising() const {
  const GaussianProcess process = Fit();
  const double best = process.At(PointOf(Favourite(process))).mean;
  return Best(candidates_, [&](const Tuning& tuning) {
    const bool tried = std::ranges::count(samples_, tuning, &Sample::tuning) > 0;
    return tried ? -1 : ExpectedImprovement(process.At(PointOf(tuning)), best);
  });
}

}  // namespace hvd
