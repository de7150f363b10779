#ifndef HVD_DAEMON_EXCHANGE_ENGINE_H_
#define HVD_DAEMON_EXCHANGE_ENGINE_H_

#include <array>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "backends/algorithms/transport_options.h"
#include "daemon/exchange/device_engine.h"
#include "daemon/exchange/exchanger.h"
#include "daemon/exchange/gpu_library.h"
#include "daemon/exchange/numa_placement.h"
#include "daemon/exchange/shipper.h"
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
    std::shared_ptr<const PostSegment> post;
    std::shared_ptr<const HostTree> tree;
    int host = 0;
    std::vector<pid_t> rank_pids;
    Settings settings;
    std::string address, secret;
    std::function<std::unique_ptr<KeyValueStore>()> open_store;
    // The rest are called on the engine's threads, until its destruction has finished.
    std::function<void(PeerEvent)> on_peer;
    std::function<void(absl::Status)> on_error;
    DeviceEngine::OnMemory on_device_memory;
    DeviceEngine::OnVerdict on_verdict;
  };

  static absl::StatusOr<std::unique_ptr<Engine>> Start(Options options, const GpuLibrary& library);
  ~Engine();

  // Call it for every set, in the schedule's order. The result is null if no member is on this
  // host.
  absl::StatusOr<std::shared_ptr<const SetSegment>> AddSet(int id, std::vector<int> ranks);
  void RemoveSet(int id);
  // These are for sets that have a member on this host.
  absl::Status Run(const Batch& batch);
  absl::Status Run(const DevicesChosen& devices);
  absl::Status Run(const TestRoute& test);
  absl::Status Run(const DropRoute& drop) { return devices_->Drop(drop.set); }
  // See Shipper::Add().
  absl::Status Ship(const Shipment& shipment, int local_rank, int other_host);
  // Once a tick.
  DeviceWatch::Verdict WatchGpus() { return devices_->Watch(); }

  bool busy() const { return exchanger_ && exchanger_->busy(); }
  void CollectExchanges(Collator& collator) {
    if (exchanger_) exchanger_->CollectTimes(collator);
    if (pinned_exchanger_) pinned_exchanger_->CollectTimes(collator);
  }

 private:
  struct Set {
    int64_t serial = 0;
    std::shared_ptr<const SetSegment> segment;
    bool exchanged = false;
  };

  Engine(Options options, const GpuLibrary& library);

  // Returns what `make` makes of a new back end. `name` keeps its connections apart from the
  // others'.
  template <typename User>
  absl::StatusOr<std::unique_ptr<User>> StartOnBackend(const std::string& name, const auto& make);
  absl::StatusOr<std::unique_ptr<Exchanger>> StartExchanger(const std::string& name, Bell& bell);

  const Options options_;
  const NumaPlacement numa_;
  std::map<int, Set> sets_;
  int64_t serials_ = 0;
  std::vector<std::unique_ptr<KeyValueStore>> stores_;
  std::unique_ptr<DeviceEngine> devices_;
  std::unique_ptr<Exchanger> exchanger_;  // Null within one host.
  // For tensors on GPUs, from their first use of it. It spends much of its time waiting for
  // backward, which must not hold up tensors in host memory.
  std::unique_ptr<Exchanger> pinned_exchanger_;
  std::array<std::unique_ptr<Shipper>, kDocks> shippers_;  // Each from its first shipment on.
};

}  // namespace hvd

#endif  // HVD_DAEMON_EXCHANGE_ENGINE_H_
