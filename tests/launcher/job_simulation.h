// One job from start to end: the real policy and the real membership, among simulated supervisors,
// agents and workers, with random delays on every route and random faults.
#ifndef HVD_TESTS_LAUNCHER_JOB_SIMULATION_H_
#define HVD_TESTS_LAUNCHER_JOB_SIMULATION_H_

#include <string>

namespace hvd::launcher {

enum class JobKind { kStatic, kElastic, kOffered };

struct JobHistory {
  std::string violation;  // The first invariant that was broken, with the log. Empty if none was.
  int exit_code = 0;
  int faults = 0;
  int generations = 0;
  int evictions = 0;  // Of hosts behind a firewall.
};

JobHistory SimulateJob(JobKind kind, unsigned seed);

}  // namespace hvd::launcher

#endif  // HVD_TESTS_LAUNCHER_JOB_SIMULATION_H_
