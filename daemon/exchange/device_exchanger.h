#ifndef HVD_DAEMON_EXCHANGE_DEVICE_EXCHANGER_H_
#define HVD_DAEMON_EXCHANGE_DEVICE_EXCHANGER_H_

#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "daemon/exchange/worker_thread.h"
#include "window/device/device_window.h"

namespace hvd {

// The agent's work on one GPU: it owns the windows there and their NCCL communicators, and queues
// the exchanges in the schedule's order.
class DeviceExchanger {
 public:
  DeviceExchanger(GpuDriver& driver, std::string uuid, std::unique_ptr<KeyValueStore> store,
                  std::function<void(absl::Status)> on_error);
  // Aborts the communicators, and frees every stream that waits on one of the windows.
  ~DeviceExchanger();

  // `share` is called on another thread, with the window for the members on this GPU.
  void AddSet(int64_t serial, std::shared_ptr<const SetSegment> segment, DeviceRoute route,
              std::function<void(Fd)> share);
  // Queues a batch. Only for a set whose GPU window is exchanged with other GPUs.
  void Add(int64_t serial, Batch batch);
  void RemoveSet(int64_t serial);

 private:
  struct Channel {
    std::unique_ptr<DeviceWindowOnStream> window;
    std::unique_ptr<Communicator> communicator;
    bool removed = false;
  };

  absl::Status Open(int64_t serial, const std::shared_ptr<const SetSegment>& segment,
                    const DeviceRoute& route, const std::function<void(Fd)>& share);
  // Whether the GPU is still at work.
  absl::StatusOr<bool> Poll();
  void ReleaseWaits();

  GpuDriver& driver_;
  const std::string uuid_;
  const std::unique_ptr<KeyValueStore> store_;
  std::unique_ptr<Gpu> gpu_;  // Opened only for an exchange, since a context takes half a GiB.
  std::mutex mutex_;          // Guards `channels_`, but `thread_` reads it without.
  std::map<int64_t, Channel> channels_;
  WorkerThread thread_;
};

}  // namespace hvd

#endif  // HVD_DAEMON_EXCHANGE_DEVICE_EXCHANGER_H_
