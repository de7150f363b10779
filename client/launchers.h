// What each launcher's variables say about this process. See docs/schedulers.md.
#ifndef HVD_CLIENT_LAUNCHERS_H_
#define HVD_CLIENT_LAUNCHERS_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace hvd {

// Texts are empty where the launcher does not tell.
struct Launch {
  int rank = 0;
  int size = 1;
  bool one_machine = true;
  std::string job;
  std::string token;
  std::string host;
  // Names of one machine that has a rank, the same for all ranks.
  std::vector<std::string> first_machine;
};

// Rank 0 of 1 if there is no launcher.
absl::StatusOr<Launch> DetectLaunch();

}  // namespace hvd

#endif  // HVD_CLIENT_LAUNCHERS_H_
