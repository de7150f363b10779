// What is known about a failure, for the one report at the end.
#ifndef HVD_LAUNCHER_JOB_INCIDENT_H_
#define HVD_LAUNCHER_JOB_INCIDENT_H_

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

namespace hvd::launcher {

class Incident {
 public:
  // From the rendezvous, or of hvdrun's own finding.
  void AddCause(const std::string& cause);
  // What the ranks were told when their generation failed. It names the rank that went first, if
  // any.
  void AddFailure(const std::string& cause);
  // What they were told when one of them left. That came before any failure, such as the exit of a
  // rank that had been told, though word of the failure may arrive sooner.
  void AddShutdown(const std::string& message);
  // A rank that has called init() again. Its shutdown was a reset, and no reason to blame it.
  void AddReturn(int rank) { returned_.insert(rank); }
  // `how` is like "rank 2 on host b exited with code 7".
  void AddExit(int rank, const std::string& how, std::vector<std::string> last_lines);
  // An exit with code 0, which is the cause if all failures only follow from it.
  void AddCleanExit(int rank, const std::string& how, std::vector<std::string> last_lines);
  // A rank that hvdrun had to stop. It may have failed first, and been slow to exit.
  void AddStopped(int rank, std::vector<std::string> last_lines);
  void AddDetails(const std::string& host, const std::string& details);

  std::string Report() const;

 private:
  struct Exit {
    int rank;
    std::string how;
    std::vector<std::string> last_lines;
  };

  // Whether the generation ended because a rank left for good.
  bool RankLeft() const;
  const std::string& telling() const { return RankLeft() ? shutdown_ : failure_; }
  bool WentFirst(int rank) const;
  bool WasTold(const Exit& exit) const;
  // The likeliest cause among the ranks that did not fail.
  std::optional<Exit> FindLeaver() const;

  std::string failure_;
  std::string shutdown_;
  std::set<int> returned_;
  std::vector<std::string> causes_;
  std::vector<Exit> exits_;
  std::vector<Exit> clean_exits_;
  std::vector<Exit> stopped_;
  std::map<std::string, std::string> details_;
};

}  // namespace hvd::launcher

#endif  // HVD_LAUNCHER_JOB_INCIDENT_H_
