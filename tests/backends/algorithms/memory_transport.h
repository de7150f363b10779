// A network between threads, on which the sanitizers see every access of the algorithms.
#ifndef HVD_TESTS_BACKENDS_ALGORITHMS_MEMORY_TRANSPORT_H_
#define HVD_TESTS_BACKENDS_ALGORITHMS_MEMORY_TRANSPORT_H_

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "backends/algorithms/transport.h"
#include "tests/backends/sites.h"

namespace hvd {

// What one site has done so far.
struct Traffic {
  int64_t connections = 0;
  int64_t messages = 0;
  int64_t bytes = 0;
};

// Makes the strictest Transports that transport.h allows: they buffer nothing, and insist on
// Connect() and on equal sizes. The sites of each job get a network of their own.
class MemoryNetworks {
 public:
  std::unique_ptr<Transport> Join(const Site& site, Traffic* traffic = nullptr);

  struct Network;

 private:
  std::mutex mutex_;
  std::map<std::string, std::shared_ptr<Network>> networks_;
};

}  // namespace hvd

#endif  // HVD_TESTS_BACKENDS_ALGORITHMS_MEMORY_TRANSPORT_H_
