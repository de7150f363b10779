// Counts what --max-restarts allows: replaced ranks for each host, or new starts of the whole job.
#ifndef HVD_LAUNCHER_JOB_RESTARTS_H_
#define HVD_LAUNCHER_JOB_RESTARTS_H_

#include <algorithm>
#include <map>
#include <set>
#include <string>

namespace hvd::launcher {

class Restarts {
 public:
  explicit Restarts(int limit) : limit_(limit) {}

  // Returns false if the host has none left. Members that fail together count as one.
  bool Take(const std::string& host, bool is_member) {
    if (is_member && in_incident_.contains(host)) return true;
    if (taken_[host] >= limit_) return false;
    ++taken_[host];
    if (is_member) in_incident_.insert(host);
    return true;
  }
  void EndIncident() { in_incident_.clear(); }
  void Forfeit() { limit_ = 0; }

  int taken(const std::string& host) const { return taken_.at(host); }
  // For the whole job. If the present incident ends it, the ranks that were replaced do not count.
  int left() const {
    int most = 0;
    for (const auto& [host, count] : taken_) {
      most = std::max(most, count - static_cast<int>(in_incident_.count(host)));
    }
    return std::max(limit_ - most, 0);
  }

 private:
  int limit_;
  std::map<std::string, int> taken_;
  std::set<std::string> in_incident_;  // The hosts that have lost a member of this generation.
};

}  // namespace hvd::launcher

#endif  // HVD_LAUNCHER_JOB_RESTARTS_H_
