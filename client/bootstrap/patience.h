#ifndef HVD_CLIENT_BOOTSTRAP_PATIENCE_H_
#define HVD_CLIENT_BOOTSTRAP_PATIENCE_H_

#include <chrono>
#include <climits>
#include <cstdio>
#include <functional>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "platform/settings.h"

namespace hvd {

// Whether a launcher of ours serves the rendezvous, and tells it of ranks that have ended.
inline bool IsSupervised() {
  return !Setting("HVD_WORKER_ID").empty() && !Setting("HVD_JOB_ID").empty();
}

// Limits one wait in init(). Other launchers may leave ranks waiting for one that never comes.
class Patience {
 public:
  explicit Patience(const std::function<bool()>& interrupted) : interrupted_(interrupted) {}

  // To be called some times a second.
  absl::Status Check(const std::string& awaited, const std::string& advice) {
    if (interrupted_()) return absl::AbortedError("interrupted while waiting for " + awaited);
    if (!limited_) return absl::OkStatus();
    const auto waited = Clock::now() - start_;
    if (waited > limit_) {
      return absl::UnavailableError(absl::StrCat("gave up after ", limit_.count(),
                                                 " s (HOROVOD_START_TIMEOUT) of waiting for ",
                                                 awaited, ". ", advice));
    }
    if (waited > kUntilNote && !std::exchange(noted_, true)) {
      std::fprintf(stderr, "hvd: still waiting for %s. %s\n", awaited.c_str(), advice.c_str());
    }
    return absl::OkStatus();
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr auto kUntilNote = std::chrono::seconds(20);

  const std::function<bool()>& interrupted_;
  const bool limited_ = !IsSupervised();
  const std::chrono::seconds limit_{
      NumberSetting("HOROVOD_START_TIMEOUT", 1, INT_MAX).value_or(600)};
  const Clock::time_point start_ = Clock::now();
  bool noted_ = false;
};

}  // namespace hvd

#endif  // HVD_CLIENT_BOOTSTRAP_PATIENCE_H_
