#ifndef HVD_DAEMON_EXCHANGE_SHIPPER_H_
#define HVD_DAEMON_EXCHANGE_SHIPPER_H_

#include <functional>
#include <map>
#include <memory>

#include "backends/backend.h"
#include "daemon/exchange/worker_thread.h"
#include "window/host_segment.h"
#include "window/post/post_segment.h"

namespace hvd {

// Carries the shipments of one dock straight to and from the other hosts, one after the other. It
// has its own thread and connections, so shipments and collectives need no common order.
class Shipper {
 public:
  Shipper(const HostSegment& segment, Dock& dock, int host, std::unique_ptr<Backend> backend,
          std::function<void(absl::Status)> on_error);
  ~Shipper();

  // The other host must add the shipments that it shares with this one in the same order.
  void Add(const Shipment& shipment, int local_rank, int other_host);

 private:
  absl::Status Carry(const Shipment& shipment, int local_rank, int other_host);
  absl::Status AwaitRank(const DockRing& ring, uint64_t step, bool outbound) const;

  const HostSegment& segment_;
  Dock& dock_;
  const int host_;
  const std::unique_ptr<Backend> backend_;
  std::map<int, std::unique_ptr<Collectives>> links_;  // By the other host. Owned by `thread_`.
  WorkerThread thread_;
};

}  // namespace hvd

#endif  // HVD_DAEMON_EXCHANGE_SHIPPER_H_
