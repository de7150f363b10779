#include "daemon/autotune/gaussian_process.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>
#include <utility>

namespace hvd {
namespace {

constexpr double kLengthScale = 0.5;
constexpr double kLeastVariance = 1e-6;  // Keeps the covariances invertible if a point repeats.

double Dot(const std::vector<double>& a, const std::vector<double>& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

double Covariance(const GaussianProcess::Point& a, const GaussianProcess::Point& b) {
  const double squared_distance = Dot(a, a) - 2 * Dot(a, b) + Dot(b, b);
  return std::exp(-squared_distance / (2 * kLengthScale * kLengthScale));
}

void Standardize(std::vector<double>& values) {
  const auto count = static_cast<double>(values.size());
  const double mean = std::accumulate(values.begin(), values.end(), 0.0) / count;
  for (double& value : values) value -= mean;
  const double deviation = std::sqrt(Dot(values, values) / count);
  if (deviation == 0) return;
  for (double& value : values) value /= deviation;
}

}  // namespace

GaussianProcess::GaussianProcess(std::vector<Point> points, std::vector<double> values,
                                 double noise)
    : points_(std::move(points)), solved_values_(std::move(values)) {
  for (const Point& point : points_) {
    std::vector<double> row = SolvedCovariances(point);
    row.push_back(std::sqrt(std::max(kLeastVariance, 1 + noise * noise - Dot(row, row))));
    factor_.push_back(std::move(row));
  }
  Standardize(solved_values_);
  Solve(solved_values_);
}

void GaussianProcess::Solve(std::vector<double>& column) const {
  for (size_t i = 0; i < column.size(); ++i) {
    for (size_t k = 0; k < i; ++k) column[i] -= factor_[i][k] * column[k];
    column[i] /= factor_[i][i];
  }
}

std::vector<double> GaussianProcess::SolvedCovariances(const Point& point) const {
  std::vector<double> column(factor_.size());
  for (size_t i = 0; i < column.size(); ++i) column[i] = Covariance(points_[i], point);
  Solve(column);
  return column;
}

GaussianProcess::Belief GaussianProcess::At(const Point& point) const {
  const std::vector<double> column = SolvedCovariances(point);
  return {Dot(column, solved_values_),
          std::sqrt(std::max(kLeastVariance, 1 - Dot(column, column)))};
}

double ExpectedImprovement(GaussianProcess::Belief belief, double best) {
  const double z = (belief.mean - best) / belief.deviation;
  const double below = std::erfc(-z / std::numbers::sqrt2) / 2;
  const double density = std::exp(-z * z / 2) / std::sqrt(2 * std::numbers::pi);
  return belief.deviation * (z * below + density);
}

}  // namespace hvd
