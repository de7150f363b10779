// Which workers a job has, and where. Pure: hosts and time in, changes out.
#ifndef HVD_LAUNCHER_JOB_ROSTER_H_
#define HVD_LAUNCHER_JOB_ROSTER_H_

#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <random>
#include <set>
#include <string>
#include <vector>

#include "launcher/job/placement.h"
#include "launcher/options/hosts.h"

namespace hvd::launcher {

using Clock = std::chrono::steady_clock;
using WorkerIds = std::vector<int64_t>;

// How long a failed host stays out of the job. The time doubles with each of its failures.
struct Backoff {
  Clock::duration shortest;
  Clock::duration longest;
};

// One process that the launcher starts. Its id is never used again.
struct Worker {
  enum class Role : uint8_t {
    kActive,
    kRetiring,   // Leaves when its generation ends.
    kDismissed,  // It or its host has failed, and how it ends no longer matters.
    kSpare,      // It waits before init() for a slot of its host to become free.
  };
  Slot slot;
  int rank = 0;         // In the latest generation. Before that, the rank it is likely to get.
  int local_rank = -1;  // Which of its host's slots it fills, for life. Unset for offered slots.
  Variables placement;  // Its rank, size and so on at the start.
  Role role = Role::kActive;
  bool started = false;
  bool member = false;       // It has been in a generation.
  bool holds_state = false;  // It has said so, as only Python's elastic programs do.
  bool stands_by = false;    // A spare that has loaded.
  bool wanted_back = false;  // The rendezvous has been asked to reinstate it.
  bool exited = false;
  std::string exception;  // Identifies the one that has ended its elastic function, if any has.

  bool active() const { return role == Role::kActive && !exited; }
  // Whether it is a process that has, or is to have, a part in the job.
  bool runs() const {
    return started && !exited && (role == Role::kActive || role == Role::kRetiring);
  }
};

class Roster {
 public:
  struct Change {
    std::vector<WorkerIds> added;  // One list for each host.
    WorkerIds seated;              // They were spares.
    WorkerIds retired;
    WorkerIds
        wanted_back;  // They are retiring with the job's state, and their slots have returned.
  };

  Roster(int max_size, std::optional<Backoff> backoff, unsigned seed)
      : max_size_(max_size), backoff_(backoff), random_(seed) {}

  // Fills `hosts` in order, except those that are `busy`, and retires workers whose slot is gone.
  Change Fit(const HostList& hosts, const std::set<std::string>& busy, Clock::time_point now,
             int min_size = 1);
  // Adds a worker for each of the slots that a scheduler has chosen.
  WorkerIds Add(const std::vector<Slot>& slots);
  // Adds spares until the host has `count`, unless it is barred.
  void AddSpares(const std::string& host, int count, Clock::time_point now);
  // The host gets no new workers: for its back-off, or for good if there is none.
  void Bar(const std::string& host, Clock::time_point now);
  bool IsBarred(const std::string& host, Clock::time_point now) const;
  // Dismisses the host's workers and bars the host.
  WorkerIds Blacklist(const std::string& host, Clock::time_point now);
  // The next Fit() retires the host's workers. The host is barred until it has been off the list.
  void Leave(const std::string& host) { leaving_.insert(host); }
  // The next Fit() retires the worker, and its slot stays empty.
  void CloseSlot(const Worker& it) { closed_slots_.emplace(it.slot.host, it.local_rank); }
  // Notes the ranks that the workers have got.
  void Assign(const Generation& generation);

  int CountActive() const;
  // The host's workers that have not exited.
  WorkerIds On(const std::string& host) const;
  std::map<int64_t, Worker>& workers() { return workers_; }
  const std::map<int64_t, Worker>& workers() const { return workers_; }

 private:
  struct Record {
    int failures = 0;
    Clock::time_point barred_until;
  };

  int64_t Append(Slot slot);
  // Whether all members are retiring, so that one must stay to pass the state on.
  bool HandsOver() const;
  std::optional<int64_t> FindSpare(const std::string& host) const;
  void PlaceUnstarted(const WorkerIds& seated = {});

  int max_size_;
  std::optional<Backoff> backoff_;
  std::mt19937_64 random_;
  std::map<int64_t, Worker> workers_;
  std::map<std::string, Record> records_;  // By host.
  std::set<std::string> leaving_;
  bool has_spares_ = false;                             // While false, no worker is a spare.
  std::set<std::pair<std::string, int>> closed_slots_;  // Each is a host and a local rank.
};

}  // namespace hvd::launcher

#endif  // HVD_LAUNCHER_JOB_ROSTER_H_
