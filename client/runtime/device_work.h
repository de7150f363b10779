#ifndef HVD_CLIENT_RUNTIME_DEVICE_WORK_H_
#define HVD_CLIENT_RUNTIME_DEVICE_WORK_H_

#include <atomic>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "client/runtime/ledger.h"
#include "window/device/device_window.h"

namespace hvd {

// This rank's GPU, and the order in which it queues collectives there. That order is the schedule's
// for all sets together, since a stream that waits for one set holds up the rest.
class DeviceWork {
 public:
  DeviceWork(const AgentLink& link, Ledger& ledger) : link_(link), ledger_(ledger) {}

  // From any thread, before the operation is submitted. The first call chooses the rank's GPU.
  // Returns how many bytes of requests to hold back.
  absl::StatusOr<int64_t> Prepare(Op& op, void* stream);
  bool in_use() const { return in_use_.load(); }
  // Only once in_use().
  const std::shared_ptr<Gpu>& gpu() const { return gpu_; }

  // The other methods are for the thread that has the executor's turn.
  absl::Status ChooseDevices(const ProcessSet& set, const DevicesChosen& devices);
  // Takes the agent's next GPU window. Windows come in the order in which their sets chose devices.
  absl::Status MapWindow();
  bool has_nccl(int set) const { return sets_.at(set)->have_nccl; }
  void Add(int set, Work work);
  void RemoveSet(int set);
  // Queues waiting work on the GPU, up to the first set that has no window yet. Returns that work.
  absl::StatusOr<std::vector<Work>> Advance();
  bool has_waiting() const { return !waiting_.empty(); }
  // Whether the GPU has done all that it was given.
  absl::StatusOr<bool> Poll();
  // Releases the stream from its waits for other processes, and returns once the stream is idle.
  void Drain();

 private:
  struct SetOnDevice {
    std::shared_ptr<const SetSegment> segment;
    DeviceRoute route;
    bool have_nccl = false;
    std::unique_ptr<DeviceWindowOnStream> window;  // Null until the agent has provided it.
  };

  absl::Status Queue(SetOnDevice& set, Work& work);
  absl::Status OpenWindow(SetOnDevice& set, GpuMemory slots);
  void ReleaseWaits();
  void ReleaseWaitsAtTheEnd(const std::stop_token& stop);

  const AgentLink& link_;
  Ledger& ledger_;

  std::mutex mutex_;  // Guards this group. Of it, only `events_` changes once `in_use_` is set.
  std::shared_ptr<Gpu> gpu_;
  int ordinal_ = HVD_CPU;
  int64_t hold_bytes_ = 0;
  uint64_t events_ = 0;
  std::atomic<bool> in_use_{false};

  // Guarded by the executor's turn.
  std::map<int, std::shared_ptr<SetOnDevice>> sets_;
  std::deque<std::shared_ptr<SetOnDevice>> without_window_;
  std::vector<std::shared_ptr<SetOnDevice>> removed_;  // Until the GPU is done with them.
  std::deque<std::pair<std::shared_ptr<SetOnDevice>, Work>> waiting_;
  bool queued_ = false;  // Whether work was queued since the stream was last seen idle.

  std::mutex windows_mutex_;  // Guards `windows_`, which the thread `releaser_` reads.
  std::vector<std::pair<std::weak_ptr<const SetSegment>, Window>> windows_;
  std::jthread releaser_;
};

}  // namespace hvd

#endif  // HVD_CLIENT_RUNTIME_DEVICE_WORK_H_
