#ifndef HVD_RENDEZVOUS_STATUS_METRICS_H_
#define HVD_RENDEZVOUS_STATUS_METRICS_H_

#include <string>
#include <vector>

#include "proto/status.pb.h"

namespace hvd {

// In Prometheus's text format.
std::string FormatMetrics(const std::vector<wire::StatusAnswer>& answers);

}  // namespace hvd

#endif  // HVD_RENDEZVOUS_STATUS_METRICS_H_
