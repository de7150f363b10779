#ifndef HVD_DAEMON_EXCHANGE_EXCHANGER_H_
#define HVD_DAEMON_EXCHANGE_EXCHANGER_H_

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "backends/backend.h"
#include "daemon/exchange/compressing_collectives.h"
#include "daemon/exchange/worker_thread.h"
#include "daemon/timeline/collator.h"
#include "platform/spinner.h"
#include "window/device/device_route.h"
#include "window/host_segment.h"
#include "window/lane.h"

namespace hvd {

// Trades the windows in host memory with the other hosts, step by step, in the schedule's order.
class Exchanger {
 public:
  // Ranks ring `bell` when they have combined a step.
  Exchanger(const HostSegment& host, Bell& bell, std::unique_ptr<Backend> backend,
            Compression compression, std::function<void(absl::Status)> on_error);
  ~Exchanger();

  // `serial` identifies the set. Unlike a set's id, it is never reused within a generation.
  // Tensors on GPUs come with their `route`, whose rail must be pinned.
  void Add(int64_t serial, std::shared_ptr<const SetSegment> segment, Batch batch,
           std::shared_ptr<const DeviceRoute> route = nullptr);
  // Connects the set's sites now. Otherwise its first batch does.
  void Connect(int64_t serial, std::shared_ptr<const SetSegment> segment);
  void RemoveSet(int64_t serial);
  // Whether a batch added now would wait behind one that has not even begun. The agent is woken
  // when this turns false.
  bool busy() const { return unfinished_.load() > 1; }
  // Hands over the times of the batches that have ended while a timeline was being recorded.
  void CollectTimes(Collator& collator);

 private:
  struct Channel {
    std::unique_ptr<Collectives> collectives;
    CompressingCollectives* compressing = nullptr;  // `collectives`, if it compresses.
    std::shared_ptr<const SetSegment> segment;      // This and `route` hold the lane's memory.
    std::shared_ptr<const DeviceRoute> route;
    std::optional<Lane> lane;
  };

  struct Times {
    Batch batch;
    int64_t begun = 0, sending = 0, done = 0;
  };

  absl::Status Open(int64_t serial, const SetSegment& segment, Channel& channel);
  static Lane& LaneOf(Channel& channel, const std::shared_ptr<const DeviceRoute>& route);
  absl::Status Exchange(int64_t serial, Channel& channel, Lane& lane, const Batch& batch);
  absl::Status AwaitCombined(Lane& lane);

  const HostSegment& host_;
  Bell& bell_;
  const std::unique_ptr<Backend> backend_;
  const Compression compression_;
  std::mutex times_mutex_;
  std::vector<Times> times_;             // Guarded by times_mutex_.
  std::map<int64_t, Channel> channels_;  // Owned by `thread_`.
  Spinner spinner_;                      // Owned by `thread_`.
  std::atomic<int> unfinished_{0};
  WorkerThread thread_;
};

// The sites of a placement, as a back end wants them.
Group GroupOf(std::string name, const Placement& placement);

}  // namespace hvd

#endif  // HVD_DAEMON_EXCHANGE_EXCHANGER_H_
