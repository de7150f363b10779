// What is known about a failure, for the one report at the end.
#ifndef HVD_LAUNCHER_INCIDENT_H_
#define HVD_LAUNCHER_INCIDENT_H_

#include <map>
#include <optional>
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

  const std::string& telling() const { return shutdown_.empty() ? failure_ : shutdown_; }
  bool WentFirst(int rank) const;
  bool WasTold(const Exit& exit) const;
  // The likeliest cause among the ranks that did not fail.
  std::optional<Exit> FindLeaver() const;

  std::string failure_;
  std::string shutdown_;
  std::vector<std::string> causes_;
  std::vector<Exit> exits_;
  std::vector<Exit> clean_exits_;
  std::vector<Exit> stopped_;
  std::map<std::string, std::string> details_;
};

}  // namespace hvd::launcher

#endif  // HVD_LAUNCHER_INCIDENT_H_
