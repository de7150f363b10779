// Looks for NaNs and infinities in a rank's own gradients, before a sum hides whose they were.
#ifndef HVD_CLIENT_API_INPUT_SCAN_H_
#define HVD_CLIENT_API_INPUT_SCAN_H_

#include <atomic>
#include <mutex>
#include <span>
#include <vector>

#include "hvd/guards.h"

namespace hvd {

// Thread-safe.
class InputScan {
 public:
  void Limit(size_t bytes_per_tensor) { limit_.store(bytes_per_tensor, std::memory_order_relaxed); }
  // For a request that Describe() has accepted.
  void Scan(const hvd_request& request) {
    if (limit_.load(std::memory_order_relaxed) > 0) ScanIfSum(request);
  }
  size_t Take(std::span<hvd_sighting> sightings);
  double seconds() const {
    return static_cast<double>(nanos_.load(std::memory_order_relaxed)) / 1e9;
  }

 private:
  void ScanIfSum(const hvd_request& request);

  std::atomic<size_t> limit_ = 0;
  std::atomic<int64_t> nanos_ = 0;
  std::mutex mutex_;
  std::vector<hvd_sighting> sightings_;  // Guarded by mutex_.
};

}  // namespace hvd

#endif  // HVD_CLIENT_API_INPUT_SCAN_H_
