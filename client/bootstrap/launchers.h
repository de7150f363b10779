// What each launcher's variables say about this process. See docs/schedulers.md.
#ifndef HVD_CLIENT_BOOTSTRAP_LAUNCHERS_H_
#define HVD_CLIENT_BOOTSTRAP_LAUNCHERS_H_

#include <sys/types.h>

#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace hvd {

// A string is empty if the launcher does not provide it.
struct Launch {
  int rank = 0;
  int size = 1;
  bool one_machine = true;
  std::string job;
  std::string token;
  std::string host;
  // Where to look for the rendezvous. A rank on that machine starts it, unless `rank_zero_serves`.
  std::vector<std::string> meeting_places;
  bool rank_zero_serves = false;
};

// Rank 0 of 1 if there is no launcher.
absl::StatusOr<Launch> DetectLaunch();

// A job id made from the process that all the job's ranks have in common.
std::string NameAfterProcess(const char* kind, pid_t pid);
// Random, in hexadecimal. platform/crypto.h would bring OpenSSL into the training process.
std::string DrawSecret();

}  // namespace hvd

#endif  // HVD_CLIENT_BOOTSTRAP_LAUNCHERS_H_
