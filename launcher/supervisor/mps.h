#ifndef HVD_LAUNCHER_SUPERVISOR_MPS_H_
#define HVD_LAUNCHER_SUPERVISOR_MPS_H_

#include <string>

#include "absl/status/status.h"
#include "rendezvous/generation.h"

namespace hvd::launcher {

// A CUDA MPS daemon that only those who know its folder use. No setting of a GPU is touched.
class Mps {
 public:
  // Changes `environment` to that of the daemon's clients.
  absl::Status Start(Variables& environment);
  // Both do nothing unless it was started.
  void Quit();
  void RemoveFolder();

 private:
  std::string folder_;
  Variables environment_;
  bool running_ = false;
};

}  // namespace hvd::launcher

#endif  // HVD_LAUNCHER_SUPERVISOR_MPS_H_
