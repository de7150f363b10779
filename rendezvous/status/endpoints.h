// What monitoring systems call: gRPC's health service and Prometheus's /metrics.
#ifndef HVD_RENDEZVOUS_STATUS_ENDPOINTS_H_
#define HVD_RENDEZVOUS_STATUS_ENDPOINTS_H_

#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"

namespace hvd {

// Serves on threads of its own, until it is destroyed.
class Endpoints {
 public:
  // Addresses are "host:port" or ":port", and empty for none. `metrics` runs on such a thread.
  static absl::StatusOr<std::unique_ptr<Endpoints>> Open(const std::string& health_address,
                                                         const std::string& metrics_address,
                                                         std::function<std::string()> metrics);
  virtual ~Endpoints() = default;
};

}  // namespace hvd

#endif  // HVD_RENDEZVOUS_STATUS_ENDPOINTS_H_
