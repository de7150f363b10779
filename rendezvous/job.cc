#include "rendezvous/job.h"

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"

namespace hvd::rendezvous {
namespace {

bool Includes(const std::string& subset, int64_t worker) {
  return absl::StrContains(absl::StrCat(",", subset, ","), absl::StrCat(",", worker, ","));
}

}  // namespace

Job::Job(Policy policy, const std::string& nonce)
    : subset_policy_{.silence = policy.silence}, nonce_(nonce) {
  memberships_.try_emplace("", policy, nonce);
}

Membership& Job::Find(const std::string& subset) {
  const auto [entry, is_new] = memberships_.try_emplace(
      subset, subset_policy_, absl::StrCat(nonce_, "-", memberships_.size()));
  if (is_new) {
    Actions nobody_to_tell;
    for (const auto& [worker, cause] : ended_) {
      if (Includes(subset, worker)) entry->second.End({worker}, cause, false, nobody_to_tell);
    }
  }
  return entry->second;
}

void Job::End(const std::vector<int64_t>& workers, const std::string& cause, bool failed,
              Actions& out) {
  Find("").End(workers, cause, failed, out);
  for (const int64_t worker : workers) {
    ended_.try_emplace(worker, cause);
    for (auto& [subset, membership] : memberships_) {
      if (Includes(subset, worker)) membership.End({worker}, cause, failed, out);
    }
  }
}

void Job::Tick(Clock::time_point now, Actions& out) {
  for (auto& [subset, membership] : memberships_) membership.Tick(now, out);
}

}  // namespace hvd::rendezvous
