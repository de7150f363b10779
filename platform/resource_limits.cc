#include "platform/resource_limits.h"

#include <dirent.h>
#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "platform/fd.h"

namespace hvd {
namespace {

struct Limit {
  int resource;
  const char* flag;
  bool in_bytes;
  std::array<int, 2> errors;
};

// A thread that gets no memory for its stack fails with EAGAIN.
constexpr std::array<Limit, 5> kLimits = {{
    {RLIMIT_NOFILE, "-n", false, {EMFILE, ETOOMANYREFS}},
    {RLIMIT_FSIZE, "-f", true, {EFBIG, EFBIG}},
    {RLIMIT_AS, "-v", true, {ENOMEM, EAGAIN}},
    {RLIMIT_DATA, "-d", true, {ENOMEM, EAGAIN}},
    {RLIMIT_NPROC, "-u", false, {EAGAIN, EAGAIN}},
}};

rlim_t CountOpenDescriptors() {
  rlim_t count = 0;
  if (DIR* folder = opendir("/proc/self/fd")) {
    while (const dirent* entry = readdir(folder)) count += entry->d_name[0] != '.';
    closedir(folder);
  }
  return count;
}

}  // namespace

std::string LimitsBehind(int error) {
  std::vector<std::string> named;
  for (const Limit& limit : kLimits) {
    rlimit value{};
    if (std::ranges::count(limit.errors, error) == 0 || getrlimit(limit.resource, &value) != 0 ||
        value.rlim_cur == RLIM_INFINITY) {
      continue;
    }
    named.push_back(absl::StrCat("ulimit ", limit.flag, " is ",
                                 limit.in_bytes ? value.rlim_cur >> 10 : value.rlim_cur,
                                 limit.in_bytes ? " KiB" : ""));
  }
  return named.empty() ? "" : absl::StrCat(" (", absl::StrJoin(named, ", "), ")");
}

absl::Status RequireSpareDescriptors(int count) {
  const rlim_t needed = CountOpenDescriptors() + count;
  rlimit files{};
  if (getrlimit(RLIMIT_NOFILE, &files) != 0 || files.rlim_cur >= needed) return absl::OkStatus();
  files.rlim_cur = needed;
  if (setrlimit(RLIMIT_NOFILE, &files) == 0) return absl::OkStatus();
  return SystemError(absl::StrCat("can't have ", needed, " files open"), EMFILE);
}

}  // namespace hvd
