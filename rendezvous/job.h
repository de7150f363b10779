#ifndef HVD_RENDEZVOUS_JOB_H_
#define HVD_RENDEZVOUS_JOB_H_

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "rendezvous/membership.h"

namespace hvd::rendezvous {

// The memberships of one job: the whole, and static ones of subsets. Pure, like them.
class Job {
 public:
  Job(Policy policy, const std::string& nonce);

  // `subset` is empty for the whole, and otherwise lists workers with commas between.
  Membership& Find(const std::string& subset);
  // Tells every membership that those workers are in, or will be.
  void End(const std::vector<int64_t>& workers, const std::string& cause, bool failed,
           Actions& out);
  void Tick(Clock::time_point now, Actions& out);

 private:
  Policy subset_policy_;
  std::string nonce_;
  std::map<std::string, Membership> memberships_;
  std::map<int64_t, std::string> ended_;
};

}  // namespace hvd::rendezvous

#endif  // HVD_RENDEZVOUS_JOB_H_
