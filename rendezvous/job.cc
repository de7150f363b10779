#include "rendezvous/job.h"

#include <algorithm>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace hvd::rendezvous {
namespace {

std::vector<int64_t> WorkersIn(const std::string& subset) {
  std::vector<int64_t> workers;
  for (const absl::string_view word : absl::StrSplit(subset, ',')) {
    if (int64_t worker = 0; absl::SimpleAtoi(word, &worker)) workers.push_back(worker);
  }
  return workers;
}

}  // namespace

Job::Job(Policy policy, const std::string& nonce)
    : subset_policy_{.silence = policy.silence, .report_grace = policy.report_grace},
      nonce_(nonce) {
  memberships_.try_emplace("", policy, nonce);
}

Membership& Job::Find(const std::string& subset) {
  if (const auto found = memberships_.find(subset); found != memberships_.end()) {
    return found->second;
  }
  const std::string nonce = absl::StrCat(nonce_, "-", memberships_.size());
  Membership& membership =
      memberships_.try_emplace(subset, subset_policy_, nonce, WorkersIn(subset)).first->second;
  Actions nobody_to_tell;
  for (const auto& [worker, cause] : ended_) {
    if (membership.IsSubsetWith(worker)) membership.End({}, cause, false, nobody_to_tell);
  }
  return membership;
}

void Job::End(const std::vector<int64_t>& workers, const Failure& cause, bool failed,
              Actions& out) {
  Find("").End(workers, cause, failed, out);
  for (const int64_t worker : workers) {
    ended_.try_emplace(worker, cause);
    for (auto& [subset, membership] : memberships_) {
      // A subset is static, so it ends as a whole.
      if (membership.IsSubsetWith(worker)) membership.End({}, cause, failed, out);
    }
  }
}

void Job::Tick(Clock::time_point now, Actions& out) {
  for (auto& [subset, membership] : memberships_) membership.Tick(now, out);
}

}  // namespace hvd::rendezvous
