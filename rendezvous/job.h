#ifndef HVD_RENDEZVOUS_JOB_H_
#define HVD_RENDEZVOUS_JOB_H_

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "rendezvous/membership.h"

namespace hvd::rendezvous {

// The memberships of one job: that of all its workers, and a static one for each subset of ranks
// that calls init() on its own. Pure: events and time in, actions out.
class Job {
 public:
  Job(Policy policy, const std::string& nonce);

  // `subset` is empty for the whole job, and otherwise lists workers with commas between.
  Membership& Find(const std::string& subset);
  // Passes the end of these workers on to every membership that has them, including later subsets.
  void End(const std::vector<int64_t>& workers, const Failure& cause, bool failed, Actions& out);
  void Tick(Clock::time_point now, Actions& out);

 private:
  Policy subset_policy_;
  std::string nonce_;
  std::map<std::string, Membership> memberships_;
  std::map<int64_t, Failure> ended_;  // By worker, for subsets that form later.
};

}  // namespace hvd::rendezvous

#endif  // HVD_RENDEZVOUS_JOB_H_
