#include "platform/bell.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>

namespace hvd {

void Bell::Sleep(uint32_t ticket, std::optional<std::chrono::nanoseconds> timeout) {
  const int64_t nanos = timeout ? timeout->count() : 0;
  const timespec limit{.tv_sec = nanos / std::nano::den, .tv_nsec = nanos % std::nano::den};
  syscall(SYS_futex, &word_, FUTEX_WAIT, ticket, timeout ? &limit : nullptr, nullptr, 0);
}

void Bell::WakeAll() { syscall(SYS_futex, &word_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0); }

}  // namespace hvd
