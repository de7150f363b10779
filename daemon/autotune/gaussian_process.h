#ifndef HVD_DAEMON_AUTOTUNE_GAUSSIAN_PROCESS_H_
#define HVD_DAEMON_AUTOTUNE_GAUSSIAN_PROCESS_H_

#include <vector>

namespace hvd {

// A smooth function on the unit cube, estimated from noisy values of it.
class GaussianProcess {
 public:
  using Point = std::vector<double>;
  // An estimate, standardized: 0 is the mean of the values, and 1 is their standard deviation.
  struct Belief {
    double mean = 0;
    double deviation = 0;
  };

  // `noise` is the standard deviation of a value's error, divided by that of all values.
  GaussianProcess(std::vector<Point> points, std::vector<double> values, double noise);

  Belief At(const Point& point) const;

 private:
  // Replaces `column` by the solution x of factor_ x = column.
  void Solve(std::vector<double>& column) const;
  std::vector<double> SolvedCovariances(const Point& point) const;

  std::vector<Point> points_;
  std::vector<std::vector<double>> factor_;  // The rows of the covariances' Cholesky factor.
  std::vector<double> solved_values_;
};

// By how much a value is expected to exceed `best`, if falling short counts as 0.
double ExpectedImprovement(GaussianProcess::Belief belief, double best);

}  // namespace hvd

#endif  // HVD_DAEMON_AUTOTUNE_GAUSSIAN_PROCESS_H_
