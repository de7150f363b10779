#ifndef HVD_DAEMON_EXCHANGER_H_
#define HVD_DAEMON_EXCHANGER_H_

#include <atomic>
#include <map>
#include <memory>

#include "backends/collectives.h"
#include "backends/shm/host_segment.h"
#include "backends/shm/set_segment.h"
#include "backends/shm/transfer.h"
#include "daemon/worker_thread.h"

namespace hvd {

// Trades the windows in host memory with the other hosts, step by step, in the schedule's order.
class Exchanger {
 public:
  Exchanger(const HostSegment& host, std::unique_ptr<Backend> backend,
            std::function<void(absl::Status)> on_error);
  ~Exchanger();

  // `serial` tells apart all the sets that a generation has had.
  void Add(int64_t serial, std::shared_ptr<const SetSegment> segment, Batch batch);
  void RemoveSet(int64_t serial);
  // Whether a batch added now would wait behind one that has not even begun. The agent is woken
  // when that ends.
  bool busy() const { return unfinished_.load() > 1; }

 private:
  struct Channel {
    std::unique_ptr<Collectives> collectives;
    std::map<SetSegment::Lane, uint64_t> steps;
  };

  absl::Status Exchange(int64_t serial, const SetSegment& segment, const Batch& batch);
  absl::Status AwaitCombined(const Window& window, uint64_t steps) const;

  const HostSegment& host_;
  const std::unique_ptr<Backend> backend_;
  std::map<int64_t, Channel> channels_;  // The thread's.
  std::atomic<int> unfinished_{0};
  WorkerThread thread_;
};

// The sites of a placement, as a back end wants them.
Group GroupOf(std::string name, const Placement& placement);
// A batch as the agent sees it, with no tensors.
std::vector<Task> TasksOf(const Batch& batch);

}  // namespace hvd

#endif  // HVD_DAEMON_EXCHANGER_H_
