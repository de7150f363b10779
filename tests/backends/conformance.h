// What collectives.h promises, checked for any back end. A back end's test writes a BackendFactory
// and calls CheckConformance() in a test case.
#ifndef HVD_TESTS_BACKENDS_CONFORMANCE_H_
#define HVD_TESTS_BACKENDS_CONFORMANCE_H_

#include <functional>
#include <memory>
#include <vector>

#include "tests/backends/sites.h"

namespace hvd {

using BackendFactory = std::function<std::unique_ptr<Backend>(const Site&)>;

struct Subject {
  BackendFactory make;
  Isolation isolation = Isolation::kThreads;
  std::vector<int> site_counts = {1, 2, 3, 4, 5, 6, 7, 8, 9};
  // Enough to reach the back end's path for large sizes, in several pieces.
  int64_t large_bytes = 0;
};

void CheckConformance(const Subject& subject);

}  // namespace hvd

#endif  // HVD_TESTS_BACKENDS_CONFORMANCE_H_
