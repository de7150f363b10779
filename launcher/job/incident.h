// Collects what is known about a job's failure, and tells the cause from its consequences for the
// one report at the end. Pure. The conclusion does not depend on the order in which news of one
// fault comes by its different routes.
#ifndef HVD_LAUNCHER_JOB_INCIDENT_H_
#define HVD_LAUNCHER_JOB_INCIDENT_H_

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "proto/failure.h"

namespace hvd::launcher {

class Incident {
 public:
  // The end of a worker's process, as its supervisor saw it.
  struct Exit {
    Failure how;  // Its one suspect is the worker.
    std::vector<std::string> last_lines;
    bool member = true;  // The worker has been in a generation.

    int64_t worker() const { return how.suspects.front().worker; }
  };
  struct Conclusion {
    std::vector<Failure> causes;  // The first cause, and then those that did not follow from it.
    std::optional<Exit> culprit;
  };

  // Something that the launcher or the rendezvous has found.
  void AddCause(const Failure& cause);
  // The first cause of the generation's failure, which all its ranks were told.
  void AddFailure(const Failure& cause);
  // The rank whose shutdown ended the generation. That came before any failure.
  void AddDeparture(const Failure& departure);
  // The worker has called init() again. Its shutdown was a reset, and no reason to blame it.
  void AddReturn(int64_t worker) { returned_.insert(worker); }
  // hvd has given the worker an error because of what others did.
  void AddTold(int64_t worker) { told_.insert(worker); }
  void AddExit(Exit exit);
  // An exit with code 0, which is the cause if all failures only follow from it.
  void AddCleanExit(Exit exit) { clean_exits_.push_back(std::move(exit)); }
  // A worker that the launcher had to stop. It may have failed first, and been slow to exit.
  void AddStopped(Exit exit) { stopped_.push_back(std::move(exit)); }
  void AddDetails(const std::string& host, const std::string& details);

  Conclusion Conclude() const;
  // The text that follows "the job failed: ".
  std::string Report() const;

 private:
  // Whether the generation ended because a rank left for good.
  bool RankLeft() const;
  // Why the generation ended, as its agents saw it.
  const std::optional<Failure>& ending() const { return RankLeft() ? departure_ : failure_; }
  bool WentFirst(const Exit& exit) const;
  bool IsConsequence(const Exit& exit) const;
  const Exit* ExitIn(const Failure& cause) const;
  // The likeliest cause among the workers that did not fail.
  std::optional<Exit> FindLeaver() const;

  std::optional<Failure> failure_, departure_;
  std::set<int64_t> returned_, told_;
  std::vector<Failure> causes_;
  std::vector<Exit> exits_, clean_exits_, stopped_;
  std::map<int64_t, size_t> exit_of_worker_;  // Indices into `exits_`.
  std::map<std::string, std::string> details_;
};

}  // namespace hvd::launcher

#endif  // HVD_LAUNCHER_JOB_INCIDENT_H_
