#ifndef HVD_PLATFORM_SHARED_MEMORY_H_
#define HVD_PLATFORM_SHARED_MEMORY_H_

#include <cstddef>
#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "platform/fd.h"

namespace hvd {

// A mapped segment with no name and a sealed size. The kernel frees it once no process has it open
// or mapped. A forked child does not inherit the mapping.
class SharedMemory {
 public:
  // Zeroed. Pages are allocated as they are touched.
  static absl::StatusOr<std::shared_ptr<SharedMemory>> Create(int64_t bytes);
  static absl::StatusOr<std::shared_ptr<SharedMemory>> Map(const Fd& fd, int64_t bytes);

  SharedMemory(Fd fd, std::byte* data, int64_t bytes)
      : fd_(std::move(fd)), data_(data), bytes_(bytes) {}
  SharedMemory(const SharedMemory&) = delete;
  SharedMemory& operator=(const SharedMemory&) = delete;
  ~SharedMemory();

  std::byte* data() const { return data_; }
  int64_t bytes() const { return bytes_; }
  // For passing the segment to other processes. -1 unless the segment came from Create().
  int fd() const { return fd_.get(); }
  // The mapping outlasts the descriptor.
  Fd TakeFd() { return std::move(fd_); }

 private:
  Fd fd_;
  std::byte* data_;
  int64_t bytes_;
};

}  // namespace hvd

#endif  // HVD_PLATFORM_SHARED_MEMORY_H_
