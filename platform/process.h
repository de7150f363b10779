// Watches processes that need not be our children, and binds threads to processors.
#ifndef HVD_PLATFORM_PROCESS_H_
#define HVD_PLATFORM_PROCESS_H_

#include <sys/types.h>

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "platform/fd.h"

namespace hvd {

class WatchedProcess {
 public:
  enum class State { kRunning, kStopped, kEnded };

  explicit WatchedProcess(pid_t pid);

  pid_t pid() const { return pid_; }
  // Readable once the process has ended. Not valid on kernels before 5.3.
  const Fd& end_event() const { return pidfd_; }
  State state() const;
  // As waitpid() would give it. Empty if the process runs, or the kernel does not say.
  std::optional<int> wait_status() const;
  // Such as "was killed by SIGKILL" or "exited with code 7". Empty if the kernel won't say.
  std::string DescribeEnd() const;

 private:
  pid_t pid_;
  Fd pidfd_;
};

// Such as "exited with code 7" or "was killed by SIGKILL (code 137)".
std::string DescribeExit(int wait_status);

// The processors on which this thread may run.
std::vector<int> AllowedCpus();
// Restricts this thread, and the threads that it starts later, to `cpus`.
void AllowCpus(std::span<const int> cpus);

// The folder of the library or program that contains `address`.
std::string FolderOf(const void* address);

}  // namespace hvd

#endif  // HVD_PLATFORM_PROCESS_H_
