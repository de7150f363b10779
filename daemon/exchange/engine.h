#ifndef HVD_DAEMON_EXCHANGE_ENGINE_H_
#define HVD_DAEMON_EXCHANGE_ENGINE_H_

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "daemon/exchange/device_exchanger.h"
#include "daemon/exchange/exchanger.h"
#include "daemon/exchange/gpu_library.h"
#include "daemon/exchange/numa_placement.h"
#include "daemon/negotiation/host_tree.h"
#include "daemon/settings.h"

namespace hvd {

// The agent's part in carrying out one generation's schedule: it hands each batch that leaves its
// site to the right back end. Destruction aborts them all, and may take a while.
class Engine {
 public:
  struct Options {
    std::shared_ptr<const HostSegment> segment;
    std::shared_ptr<const HostTree> tree;
    int host = 0;
    std::vector<pid_t> rank_pids;
    Settings settings;
    std::string address, secret;
    std::function<std::unique_ptr<KeyValueStore>()> open_store;
    // These two are called on the engine's threads.
    std::function<void(absl::Status)> on_error;
    std::function<void(std::vector<int> local_ranks, Fd window)> on_device_window;
  };

  static absl::StatusOr<std::unique_ptr<Engine>> Start(Options options, const GpuLibrary& library);
  ~Engine();

  // For every set, in the schedule's order. The result is null if no member is on this host.
  absl::StatusOr<std::shared_ptr<const SetSegment>> AddSet(int id, std::vector<int> ranks);
  void RemoveSet(int id);
  // These two are for sets that have a member here. The first returns true on one of the hosts
  // if GPU tensors will go through host memory.
  absl::StatusOr<bool> ChooseDevices(const DevicesChosen& devices);
  absl::Status Run(const Batch& batch);

  bool busy() const { return exchanger_ && exchanger_->busy(); }
  void CollectExchanges(Collator& collator) {
    if (exchanger_) exchanger_->CollectTimes(collator);
  }

 private:
  struct Set {
    int64_t serial = 0;
    std::shared_ptr<const SetSegment> segment;
    bool exchanged = false;
    bool has_devices = false, through_host = false;
    std::vector<DeviceExchanger*> gpus;  // Those that exchange its windows.
  };

  Engine(Options options, const GpuLibrary& library)
      : options_(std::move(options)), library_(library) {}

  absl::Status StartExchanger();

  const Options options_;
  const GpuLibrary& library_;
  const NumaPlacement numa_;
  std::map<int, Set> sets_;
  int64_t serials_ = 0;
  std::unique_ptr<KeyValueStore> store_;
  std::map<std::string, std::unique_ptr<DeviceExchanger>> gpus_;  // By UUID.
  std::unique_ptr<Exchanger> exchanger_;                          // Null within one host.
};

}  // namespace hvd

#endif  // HVD_DAEMON_EXCHANGE_ENGINE_H_
