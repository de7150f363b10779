// What the wheel's binaries use of glibc 2.29 to 2.36, for systems that have 2.28. This becomes
// part of libhvd_compat.so, which the loader searches last, so a newer glibc's own functions win.
// See old_systems.py.
#include <dirent.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdint>
#include <cstdlib>
#include <ctime>

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): the names are glibc's.
#pragma GCC visibility push(default)
extern "C" {

char __libc_single_threaded = 0;

pid_t gettid() noexcept { return static_cast<pid_t>(syscall(SYS_gettid)); }

// On 64-bit machines, glibc's struct stat is the kernel's.
int fstatat(int folder, const char* path, struct stat* info, int flags) noexcept {
  return static_cast<int>(syscall(SYS_newfstatat, folder, path, info, flags));
}
int fstat(int fd, struct stat* info) noexcept {
  return static_cast<int>(syscall(SYS_fstat, fd, info));
}
int stat(const char* path, struct stat* info) noexcept { return fstatat(AT_FDCWD, path, info, 0); }
int lstat(const char* path, struct stat* info) noexcept {
  return fstatat(AT_FDCWD, path, info, AT_SYMLINK_NOFOLLOW);
}
int fstatat64(int folder, const char* path, struct stat64* info, int flags) noexcept {
  return fstatat(folder, path, reinterpret_cast<struct stat*>(info), flags);
}
int fstat64(int fd, struct stat64* info) noexcept {
  return fstat(fd, reinterpret_cast<struct stat*>(info));
}
int stat64(const char* path, struct stat64* info) noexcept {
  return fstatat64(AT_FDCWD, path, info, 0);
}
int lstat64(const char* path, struct stat64* info) noexcept {
  return fstatat64(AT_FDCWD, path, info, AT_SYMLINK_NOFOLLOW);
}

// Called between fork() and exec(), so it must not allocate as opendir() does.
void closefrom(int lowest) noexcept {
  const int listing = open("/proc/self/fd", O_RDONLY | O_DIRECTORY);
  if (listing < 0) std::abort();  // As glibc does.
  alignas(dirent64) std::array<char, 4096> entries;
  for (ssize_t length = 0;
       (length = syscall(SYS_getdents64, listing, entries.data(), entries.size())) > 0;) {
    for (ssize_t at = 0; at < length;) {
      const auto* entry = reinterpret_cast<const dirent64*>(&entries[at]);
      const auto fd = static_cast<int>(std::strtol(entry->d_name, nullptr, 10));
      if (entry->d_name[0] != '.' && fd >= lowest && fd != listing) close(fd);
      at += entry->d_reclen;
    }
  }
  close(listing);
}

const char* sigabbrev_np(int number) noexcept {
  static constexpr std::array kNames = {
      "HUP",  "INT",  "QUIT", "ILL",    "TRAP",   "ABRT",  "BUS",  "FPE",  "KILL", "USR1", "SEGV",
      "USR2", "PIPE", "ALRM", "TERM",   "STKFLT", "CHLD",  "CONT", "STOP", "TSTP", "TTIN", "TTOU",
      "URG",  "XCPU", "XFSZ", "VTALRM", "PROF",   "WINCH", "POLL", "PWR",  "SYS"};
  return number >= 1 && number <= kNames.size() ? kNames[number - 1] : nullptr;
}

// For std::condition_variable, whose own clock is CLOCK_REALTIME.
int pthread_cond_clockwait(pthread_cond_t* condition, pthread_mutex_t* mutex, clockid_t clock,
                           const timespec* deadline) {
  constexpr int64_t kSecond = 1'000'000'000;
  timespec now{};
  timespec today{};
  clock_gettime(clock, &now);
  clock_gettime(CLOCK_REALTIME, &today);
  const int64_t nanoseconds = today.tv_nsec + deadline->tv_nsec - now.tv_nsec + kSecond;
  const timespec until{today.tv_sec + deadline->tv_sec - now.tv_sec - 1 + nanoseconds / kSecond,
                       nanoseconds % kSecond};
  return pthread_cond_timedwait(condition, mutex, &until);
}

void arc4random_buf(void* buffer, size_t size) noexcept {
  for (size_t filled = 0; filled < size;) {
    const ssize_t count = getrandom(static_cast<char*>(buffer) + filled, size - filled, 0);
    if (count < 0 && errno != EINTR) std::abort();
    if (count > 0) filled += count;
  }
}

uint32_t arc4random() noexcept {
  uint32_t value = 0;
  arc4random_buf(&value, sizeof value);
  return value;
}

}  // extern "C"
#pragma GCC visibility pop
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
