#ifndef HVD_BACKENDS_FABRIC_WAITER_H_
#define HVD_BACKENDS_FABRIC_WAITER_H_

#include <chrono>

#include "backends/fabric/endpoint.h"

namespace hvd::fabric {

// Passes the time between two polls that find nothing. It spins briefly, and then sleeps on the
// provider's wait object. Where there is none, as on EFA, it naps for a quarter of the time that it
// has already waited. Make a new one whenever a piece has finished.
class Waiter {
 public:
  // Returns early if `wake_fd` is readable.
  void Pause(Endpoint& endpoint, bool must_retry, int wake_fd);

 private:
  std::chrono::steady_clock::time_point since_ = std::chrono::steady_clock::now();
  int idle_wakeups_ = 0;
};

}  // namespace hvd::fabric

#endif  // HVD_BACKENDS_FABRIC_WAITER_H_
