#ifndef HVD_LAUNCHER_SYSTEM_OUTPUT_H_
#define HVD_LAUNCHER_SYSTEM_OUTPUT_H_

#include <cerrno>
#include <cstdio>
#include <cstring>

namespace hvd::launcher {

// For the end of main(). Returns `exit_code`, or 1 if what was printed could not be written.
inline int FlushOutput(const char* program, int exit_code) {
  if (std::fflush(stdout) == 0 && !std::ferror(stdout)) return exit_code;
  std::fprintf(stderr, "%s: can't write to stdout: %s\n", program, std::strerror(errno));
  return 1;
}

}  // namespace hvd::launcher

#endif  // HVD_LAUNCHER_SYSTEM_OUTPUT_H_
