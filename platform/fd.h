#ifndef HVD_PLATFORM_FD_H_
#define HVD_PLATFORM_FD_H_

#include <unistd.h>

#include <cerrno>
#include <string>
#include <system_error>
#include <utility>

#include "absl/status/status.h"

namespace hvd {

// Owns a file descriptor.
class Fd {
 public:
  Fd() = default;
  explicit Fd(int fd) : fd_(fd) {}
  Fd(Fd&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Fd& operator=(Fd&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Fd() { Close(); }

  int get() const { return fd_; }
  bool valid() const { return fd_ >= 0; }
  void Close() {
    if (valid()) close(std::exchange(fd_, -1));
  }

 private:
  int fd_ = -1;
};

// The failure of the system call just made, as "<action>: <reason>". If a `ulimit` may be the
// cause, the message names it.
absl::Status SystemError(const std::string& action, int error = errno);

}  // namespace hvd

#endif  // HVD_PLATFORM_FD_H_
