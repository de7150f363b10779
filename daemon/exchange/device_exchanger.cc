#include "daemon/exchange/device_exchanger.h"

#include "absl/strings/str_cat.h"
#include "daemon/exchange/exchanger.h"
#include "platform/status_macros.h"
#include "window/device/loader.h"

namespace hvd {

DeviceExchanger::DeviceExchanger(GpuDriver& driver, std::string uuid,
                                 std::unique_ptr<KeyValueStore> store,
                                 std::function<void(absl::Status)> on_error)
    : driver_(driver),
      uuid_(std::move(uuid)),
      store_(std::move(store)),
      thread_("hvd-gpu", std::move(on_error), [this] { return Poll(); }) {}

DeviceExchanger::~DeviceExchanger() {
  constexpr std::chrono::milliseconds kInterval{1};
  thread_.Stop();
  store_->Cancel();
  {
    // Both the running job and an abort may be waiting for the stream.
    const std::jthread releaser([&](const std::stop_token& done) {
      for (; !done.stop_requested(); std::this_thread::sleep_for(kInterval)) ReleaseWaits();
    });
    thread_.Join();
    std::vector<std::jthread> aborts;  // In parallel: each waits for the others' kernels.
    for (auto& entry : channels_) {
      aborts.emplace_back([&entry] { entry.second.communicator.reset(); });
    }
    aborts.clear();
    while (gpu_ && gpu_->Busy()) std::this_thread::sleep_for(kInterval);
  }
  ReleaseWaits();
}

void DeviceExchanger::ReleaseWaits() {
  const std::lock_guard lock(mutex_);
  for (const auto& [serial, channel] : channels_) channel.window->ReleaseWaits();
}

void DeviceExchanger::AddSet(int64_t serial, std::shared_ptr<const SetSegment> segment,
                             DeviceRoute route, std::function<void(Fd)> share) {
  thread_.Add([=, this] { return Open(serial, segment, route, share); });
}

absl::Status DeviceExchanger::Open(int64_t serial, const std::shared_ptr<const SetSegment>& segment,
                                   const DeviceRoute& route, const std::function<void(Fd)>& share) {
  thread_.owner().Check();
  const WindowShape shape = route.WindowIn(*segment).shape;
  HVD_ASSIGN_OR_RETURN(Fd descriptor, driver_.CreateWindow(uuid_, shape.bytes()));
  if (!shape.exchanged) {
    share(std::move(descriptor));
    return absl::OkStatus();
  }
  if (!gpu_) {
    HVD_ASSIGN_OR_RETURN(gpu_, driver_.OpenUuid(uuid_));
  }
  HVD_ASSIGN_OR_RETURN(GpuMemory slots, gpu_->MapWindow(descriptor, shape.bytes()));
  HVD_ASSIGN_OR_RETURN(auto window,
                       DeviceWindowOnStream::Open(*gpu_, segment, route, std::move(slots)));
  const CommunicatorOptions options{.library = NcclLibraryPath(),
                                    .group = GroupOf(absl::StrCat("gpu", serial), route.placement),
                                    .chunk_bytes = shape.chunk_bytes,
                                    .cancelled = [this] { return thread_.stopping(); }};
  {
    const std::lock_guard lock(mutex_);
    channels_[serial].window = std::move(window);
  }
  HVD_ASSIGN_OR_RETURN(channels_.at(serial).communicator, driver_.Connect(*gpu_, options, *store_));
  // The window is shared last, so that a failure to connect reaches the ranks before they rely on
  // it.
  share(std::move(descriptor));
  return absl::OkStatus();
}

void DeviceExchanger::Add(int64_t serial, Batch batch) {
  thread_.Add([this, serial, batch = std::move(batch)] {
    Channel& channel = channels_.at(serial);
    return channel.window->QueueExchange(TasksOf(batch), *channel.communicator, [&] {
      return thread_.stopping() ? absl::CancelledError("the generation has ended")
                                : channel.communicator->Poll();
    });
  });
}

void DeviceExchanger::RemoveSet(int64_t serial) {
  thread_.Add([this, serial] {
    if (channels_.contains(serial)) channels_.at(serial).removed = true;
    return absl::OkStatus();
  });
}

absl::StatusOr<bool> DeviceExchanger::Poll() {
  thread_.owner().Check();
  if (!gpu_) return false;
  for (const auto& [serial, channel] : channels_) HVD_RETURN_IF_ERROR(channel.communicator->Poll());
  HVD_ASSIGN_OR_RETURN(const bool dry, gpu_->Poll());
  if (!dry) return true;
  bool flushing = false;
  for (auto next = channels_.begin(); next != channels_.end();) {
    const auto entry = next++;
    if (!entry->second.removed) continue;
    HVD_ASSIGN_OR_RETURN(const bool flushed, entry->second.communicator->Flush());
    flushing |= !flushed;
    if (!flushed) continue;
    // Unmapping may wait for the GPU, so it comes after the lock that ReleaseWaits() needs.
    std::unique_lock lock(mutex_);
    const auto gone = channels_.extract(entry);
    lock.unlock();
  }
  return flushing;
}

}  // namespace hvd
