#ifndef HVD_DAEMON_EXCHANGE_ENGINE_H_
#define HVD_DAEMON_EXCHANGE_ENGINE_H_

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "backends/gloo/backend.h"
#include "daemon/exchange/device_exchanger.h"
#include "daemon/exchange/exchanger.h"
#include "daemon/exchange/gpu_library.h"
#include "daemon/exchange/numa_placement.h"
#include "daemon/negotiation/host_tree.h"
#include "daemon/settings.h"

namespace hvd {

// The agent's part in carrying out one generation's schedule: it hands each batch that must leave
// this host or GPU to the right back end. Destruction aborts the back ends and may take a while, so
// it is left to an EngineReaper.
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
    // The rest are called on the engine's threads, until its destruction has finished.
    std::function<void(PeerEvent)> on_peer;
    std::function<void(absl::Status)> on_error;
    std::function<void(std::vector<int> local_ranks, Fd window)> on_device_window;
  };

  static absl::StatusOr<std::unique_ptr<Engine>> Start(Options options, const GpuLibrary& library);
  ~Engine();

  // Call it for every set, in the schedule's order. The result is null if no member is on this
  // host.
  absl::StatusOr<std::shared_ptr<const SetSegment>> AddSet(int id, std::vector<int> ranks);
  void RemoveSet(int id);
  // For a set that has a member on this host. Returns whether this host is the one to warn that the
  // set's GPU tensors will go through host memory.
  absl::StatusOr<bool> ChooseDevices(const DevicesChosen& devices);
  // For a batch whose set has a member on this host.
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
    std::vector<DeviceExchanger*> gpus;  // Those that exchange the set's windows.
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
