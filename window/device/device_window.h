#ifndef HVD_WINDOW_DEVICE_DEVICE_WINDOW_H_
#define HVD_WINDOW_DEVICE_DEVICE_WINDOW_H_

#include <atomic>
#include <functional>
#include <memory>
#include <string>

#include "window/device/gpu.h"
#include "window/set_segment.h"
#include "window/transfer.h"

namespace hvd {

// Raises the window's counters beyond every step, which ends every stream's wait on them. Queued
// work lowers the counters again, so repeat the call until the stream is idle.
void ReleaseWaitsOn(const Window& window);

// Where a set's tensors on GPUs meet, as seen from one GPU. With NCCL each GPU is a site, with a
// window in its own memory. Without NCCL each host is a site, with a window in pinned memory.
struct DeviceRoute {
  bool through_host = false;
  Placement placement;

  static DeviceRoute Of(const SetSegment& segment, const DevicesChosen& devices,
                        const std::string& uuid);
  Window WindowIn(const SetSegment& segment) const;
};

// A device lane's window as one process's stream sees it. The stages and counters are those of a
// host lane, but the GPU does the waiting: the host only queues the steps.
class DeviceWindowOnStream {
 public:
  // Called while the stream is too far behind for more to be queued. An error ends the wait.
  using Check = std::function<absl::Status()>;

  // `slots` is null if the route goes through the host. `gpu` must outlive the result.
  static absl::StatusOr<std::unique_ptr<DeviceWindowOnStream>> Open(
      Gpu& gpu, std::shared_ptr<const SetSegment> segment, DeviceRoute route, GpuMemory slots);

  // Queues Put, Combine and Take. `exchanger_bell` is rung for steps that go through the host.
  absl::Status QueueAsMember(int rank, std::span<const Task> tasks, Bell& exchanger_bell,
                             const Check& check);
  // Queues the Exchange stage, in the agent.
  absl::Status QueueExchange(std::span<const Task> tasks, Collectives& collectives,
                             const Check& check);
  void ReleaseWaits() const { ReleaseWaitsOn(window_); }

 private:
  DeviceWindowOnStream(Gpu& gpu, std::shared_ptr<const SetSegment> segment, DeviceRoute route);

  std::byte* OnGpu(const std::atomic<uint64_t>& counter) const;
  void WaitForOthers(int seat, std::atomic<uint64_t> StepCounters::*counter, uint64_t steps);
  absl::Status KeepWithinReach(const std::atomic<uint64_t>& done, const Check& check) const;
  void QueueTake(int seat, const Transfer& transfer, int64_t within, uint64_t step);

  Gpu& gpu_;
  const std::shared_ptr<const SetSegment> segment_;
  const DeviceRoute route_;
  Window window_;
  GpuMemory counters_, slots_;
  uint64_t queued_ = 0;
};

}  // namespace hvd

#endif  // HVD_WINDOW_DEVICE_DEVICE_WINDOW_H_
