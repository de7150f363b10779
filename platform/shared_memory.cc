#include "platform/shared_memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include "absl/strings/str_cat.h"
#include "platform/status_macros.h"

namespace hvd {
namespace {

absl::Status SegmentError(const char* verb, int64_t bytes) {
  const int error = errno;
  return SystemError(absl::StrCat("can't ", verb, " ", bytes, " bytes of shared memory"), error);
}

// The kernel counts a memfd as a file for `ulimit -f`, although it takes no room on any disk. So
// the soft limit is lifted for this one call. Beyond the hard limit, ftruncate() would raise
// SIGXFSZ.
bool Resize(const Fd& fd, int64_t bytes) {
  rlimit limit{};
  if (getrlimit(RLIMIT_FSIZE, &limit) != 0 || bytes <= limit.rlim_cur) {
    return ftruncate(fd.get(), bytes) == 0;
  }
  if (bytes > limit.rlim_max) {
    errno = EFBIG;
    return false;
  }
  const rlimit lifted{limit.rlim_max, limit.rlim_max};
  const bool resized = setrlimit(RLIMIT_FSIZE, &lifted) == 0 && ftruncate(fd.get(), bytes) == 0;
  setrlimit(RLIMIT_FSIZE, &limit);
  return resized;
}

absl::StatusOr<std::byte*> MapPages(const Fd& fd, int64_t bytes) {
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd.get(), 0);
  if (data == MAP_FAILED) return SegmentError("map", bytes);
  madvise(data, bytes, MADV_DONTFORK);
  return static_cast<std::byte*>(data);
}

}  // namespace

absl::StatusOr<std::shared_ptr<SharedMemory>> SharedMemory::Create(int64_t bytes) {
  Fd fd(memfd_create("hvd", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!fd.valid() || !Resize(fd, bytes) ||
      fcntl(fd.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    return SegmentError("create", bytes);
  }
  HVD_ASSIGN_OR_RETURN(std::byte * data, MapPages(fd, bytes));
  return std::make_shared<SharedMemory>(std::move(fd), data, bytes);
}

absl::StatusOr<std::shared_ptr<SharedMemory>> SharedMemory::Map(const Fd& fd, int64_t bytes) {
  struct stat status {};
  if (fstat(fd.get(), &status) != 0 || status.st_size != bytes) {
    return absl::UnavailableError(
        absl::StrCat("expected ", bytes, " bytes of shared memory, got ", status.st_size));
  }
  HVD_ASSIGN_OR_RETURN(std::byte * data, MapPages(fd, bytes));
  return std::make_shared<SharedMemory>(Fd(), data, bytes);
}

SharedMemory::~SharedMemory() { munmap(data_, bytes_); }

}  // namespace hvd
