// Which workers a job has, and where. Pure: hosts and time in, changes out.
#ifndef HVD_LAUNCHER_JOB_ROSTER_H_
#define HVD_LAUNCHER_JOB_ROSTER_H_

#include <cstdint>
#include <map>
#include <optional>
#include <random>
#include <set>
#include <string>
#include <vector>

#include "launcher/options/hosts.h"
#include "launcher/options/options.h"
#include "launcher/system/child.h"

namespace hvd::launcher {

using WorkerIds = std::vector<int64_t>;

struct Worker {
  enum class Role : uint8_t {
    kActive,
    kRetiring,   // Leaves with its generation.
    kDismissed,  // Its host has failed, and its fate no longer matters.
  };
  std::string host;
  int rank = 0;         // The latest, or at first the likely one.
  Variables placement;  // Its rank, size and so on at the start.
  Role role = Role::kActive;
  bool started = false;
  bool member = false;  // It has been in a generation.
  bool exited = false;

  bool active() const { return role == Role::kActive && !exited; }
};

class Roster {
 public:
  struct Change {
    std::vector<WorkerIds> added;  // By host.
    WorkerIds retired;
  };

  Roster(int max_size, std::optional<Cooldown> cooldown, unsigned seed)
      : max_size_(max_size), cooldown_(cooldown), random_(seed) {}

  // Fills `hosts` in order, but adds nothing to the `busy`. Retires those who have no slot now.
  Change Fit(const HostList& hosts, const std::set<std::string>& busy, Clock::time_point now);
  // Dismisses the host's workers and bars it: for its cooldown, or for good.
  WorkerIds Blacklist(const std::string& host, Clock::time_point now);
  // The next Fit() retires the host's workers. It is barred until it has been off the list.
  void Leave(const std::string& host) { leaving_.insert(host); }
  void Assign(const Generation& generation);

  int CountActive() const;
  // Of those that have not exited.
  WorkerIds On(const std::string& host) const;
  std::map<int64_t, Worker>& workers() { return workers_; }

 private:
  struct Record {
    int failures = 0;
    Clock::time_point barred_until;
  };

  void Place();

  int max_size_;
  std::optional<Cooldown> cooldown_;
  std::minstd_rand random_;
  std::map<int64_t, Worker> workers_;
  std::map<std::string, Record> records_;
  std::set<std::string> leaving_;
};

}  // namespace hvd::launcher

#endif  // HVD_LAUNCHER_JOB_ROSTER_H_
