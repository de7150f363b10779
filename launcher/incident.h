// What is known about a failure, for the one report at the end.
#ifndef HVD_LAUNCHER_INCIDENT_H_
#define HVD_LAUNCHER_INCIDENT_H_

#include <map>
#include <string>
#include <vector>

namespace hvd::launcher {

class Incident {
 public:
  // From the rendezvous, or of hvdrun's own finding.
  void AddCause(const std::string& cause);
  // What the ranks were told when their generation ended. It names the rank that went first, if
  // any.
  void AddTelling(const std::string& message);
  // `how` is like "rank 2 on host b exited with code 7".
  void AddExit(int rank, const std::string& how, std::vector<std::string> last_lines);
  // An exit with code 0. The first is the cause if all other failures only follow from it.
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

  bool WentFirst(int rank) const;
  bool WasTold(const Exit& exit) const;

  std::string telling_;
  std::vector<std::string> causes_;
  std::vector<Exit> exits_;
  std::vector<Exit> leavers_;  // Left without failing. The last is the likeliest cause.
  std::map<std::string, std::string> details_;
};

}  // namespace hvd::launcher

#endif  // HVD_LAUNCHER_INCIDENT_H_
