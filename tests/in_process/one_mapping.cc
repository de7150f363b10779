// TSan knows memory by its address. If the agent and each rank mapped a segment for themselves, it
// would see neither their races nor their synchronization. So under TSan, the linker's --wrap makes
// all mappings of one file the same mapping. Other builds keep them apart, so that a party that
// uses a segment after unmapping it crashes.
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <mutex>
#include <vector>

namespace {

#ifdef __SANITIZE_THREAD__
constexpr bool kShareMappings = true;
#else
constexpr bool kShareMappings = false;
#endif

struct Mapping {
  ino_t file;
  void* address;
  int users;
};

std::mutex mappings_mutex;
std::vector<Mapping> mappings;

}  // namespace

extern "C" {

void* __real_mmap(void* hint, size_t bytes, int protection, int flags, int fd, off_t offset);
int __real_munmap(void* address, size_t bytes);

void* __wrap_mmap(void* hint, size_t bytes, int protection, int flags, int fd, off_t offset) {
  struct stat file {};
  if (!kShareMappings || !(flags & MAP_SHARED) || fstat(fd, &file) != 0) {
    return __real_mmap(hint, bytes, protection, flags, fd, offset);
  }
  const std::lock_guard lock(mappings_mutex);
  const auto known = std::ranges::find(mappings, file.st_ino, &Mapping::file);
  if (known != mappings.end()) {
    ++known->users;
    return known->address;
  }
  void* address = __real_mmap(hint, bytes, protection, flags, fd, offset);
  if (address != MAP_FAILED) mappings.push_back({file.st_ino, address, 1});
  return address;
}

int __wrap_munmap(void* address, size_t bytes) {
  const std::lock_guard lock(mappings_mutex);
  if (const auto known = std::ranges::find(mappings, address, &Mapping::address);
      known != mappings.end()) {
    if (--known->users > 0) return 0;
    mappings.erase(known);
  }
  return __real_munmap(address, bytes);
}

}  // extern "C"
