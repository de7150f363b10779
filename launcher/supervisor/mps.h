#ifndef HVD_LAUNCHER_SUPERVISOR_MPS_H_
#define HVD_LAUNCHER_SUPERVISOR_MPS_H_

#include <string>

#include "absl/status/status.h"
#include "rendezvous/generation.h"

namespace hvd::launcher {

// A CUDA MPS daemon that is private to the job: clients find it by its folder. No setting of a GPU
// is touched.
class Mps {
 public:
  // Changes `environment` to that of the daemon's clients.
  absl::Status Start(Variables& environment);
  // Both do nothing unless the daemon was started.
  void Quit();
  void RemoveFolder();

 private:
  std::string folder_;
  Variables environment_;
  bool running_ = false;
};

}  // namespace hvd::launcher

#endif  // HVD_LAUNCHER_SUPERVISOR_MPS_H_
