// Runs the same code on several sites at once.
#ifndef HVD_TESTS_BACKENDS_SITES_H_
#define HVD_TESTS_BACKENDS_SITES_H_

#include <functional>
#include <memory>
#include <string>

#include "backends/backend.h"

namespace hvd {

struct Site {
  int index = 0;
  int count = 0;
  KeyValueStore& store;
  // The same on all sites, and this job's alone.
  std::string directory;

  // Waits for all sites, without the back end.
  void Meet(const std::string& name) const;
  // All sites, or those for which `is_member` holds. The sites get different weights.
  Group MakeGroup(const std::string& name, const std::function<bool(int)>& is_member = {}) const;
};

enum class Isolation { kThreads, kProcesses };

// Returns how many sites reached the end of `body`. Catch2's macros work on one thread only, so
// `body` uses Expect() and Must(). Those abort on a failure, or other sites would wait for ever.
int RunSites(int count, Isolation isolation, const std::function<void(const Site&)>& body);

void Expect(bool condition, const std::string& what, int line = __builtin_LINE());
void Must(const absl::Status& status, int line = __builtin_LINE());
template <typename T>
T Must(absl::StatusOr<T> result, int line = __builtin_LINE()) {
  Must(result.status(), line);
  return *std::move(result);
}

}  // namespace hvd

#endif  // HVD_TESTS_BACKENDS_SITES_H_
