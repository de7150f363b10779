// Trains a softmax classifier on handwritten digits. docs/cpp.md shows how to build and run it.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <fstream>
#include <hvd/hvd.hpp>
#include <numeric>
#include <random>
#include <vector>

namespace {

constexpr int kInputs = 65;  // 8 x 8 pixels, and a constant for the bias.
constexpr int kClasses = 10;
constexpr int kSteps = 600;
constexpr int kBatch = 32;

struct Digit {
  std::array<float, kInputs> inputs;
  int label;
};
using Weights = std::array<float, kClasses * kInputs>;

// Each line has 64 pixels from 0 to 16 and a label, separated by spaces.
std::vector<Digit> ReadDigits(const char* path) {
  std::ifstream file(path);
  std::vector<Digit> digits;
  while (file >> std::ws && !file.eof()) {
    Digit digit{};
    for (int i = 0; i < kInputs - 1; ++i) file >> digit.inputs[i];
    if (!(file >> digit.label) || digit.label < 0 || digit.label >= kClasses) return {};
    for (float& pixel : digit.inputs) pixel /= 16;
    digit.inputs.back() = 1;
    digits.push_back(digit);
  }
  return digits;
}

std::array<float, kClasses> Probabilities(const Weights& weights, const Digit& digit) {
  std::array<float, kClasses> scores;
  for (int c = 0; c < kClasses; ++c) {
    scores[c] =
        std::inner_product(digit.inputs.begin(), digit.inputs.end(), &weights[c * kInputs], 0.0F);
  }
  const float best = *std::max_element(scores.begin(), scores.end());
  for (float& score : scores) score = std::exp(score - best);
  const float total = std::accumulate(scores.begin(), scores.end(), 0.0F);
  for (float& score : scores) score /= total;
  return scores;
}

void Train(const std::vector<Digit>& training, const std::vector<Digit>& held_out) {
  hvd::Session session;
  std::mt19937 random(session.rank());  // Each rank draws its own batches.
  Weights weights;
  for (float& weight : weights) weight = std::normal_distribution<float>(0, 0.01F)(random);
  session.Broadcast(weights, /*root_rank=*/0).Wait();

  for (int step = 0; step < kSteps; ++step) {
    Weights gradient{};
    for (int i = 0; i < kBatch; ++i) {
      const Digit& digit = training[random() % training.size()];
      std::array<float, kClasses> errors = Probabilities(weights, digit);
      errors[digit.label] -= 1;
      for (size_t j = 0; j < gradient.size(); ++j) {
        gradient[j] += errors[j / kInputs] * digit.inputs[j % kInputs] / kBatch;
      }
    }
    session.Allreduce(gradient).Wait();
    for (size_t j = 0; j < weights.size(); ++j) weights[j] -= gradient[j];
  }

  const auto correct = std::count_if(held_out.begin(), held_out.end(), [&](const Digit& digit) {
    const std::array<float, kClasses> scores = Probabilities(weights, digit);
    return std::max_element(scores.begin(), scores.end()) - scores.begin() == digit.label;
  });
  if (session.rank() == 0) {
    std::printf("held-out accuracy: %.1f%%\n", 100.0 * correct / held_out.size());
  }
}

}  // namespace

int main(int argc, char** argv) {
  const std::vector<Digit> digits = argc == 2 ? ReadDigits(argv[1]) : std::vector<Digit>();
  if (digits.size() < 2) {
    std::fprintf(stderr, "usage: digits FILE, whose lines have 64 pixels and a label\n");
    return 2;
  }
  std::vector<Digit> training, held_out;
  for (size_t i = 0; i < digits.size(); ++i) (i % 5 ? training : held_out).push_back(digits[i]);
  try {
    Train(training, held_out);
  } catch (const hvd::Error& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
