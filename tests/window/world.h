// All the lanes of a job, in one thread. Processors stand in for the GPUs, and each window or part
// is an allocation of its own, so that ASan sees a step that leaves it.
#ifndef HVD_TESTS_WINDOW_WORLD_H_
#define HVD_TESTS_WINDOW_WORLD_H_

#include <deque>
#include <map>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include "window/device/device_route.h"
#include "window/lane.h"

namespace hvd {

class World {
 public:
  using Bytes = std::vector<std::byte>;

  struct Cost {
    std::vector<int64_t> sent;  // The bytes that each site has for others.
    int64_t put = 0;            // The bytes that all members wrote to their windows in Put.
    int64_t steps = 0;
  };

  // Without `devices`, tensors are in host memory.
  World(const std::vector<int>& host_of_rank, const Geometry& geometry,
        const std::optional<DevicesChosen>& devices = std::nullopt);

  int size() const { return static_cast<int>(members_.size()); }
  const Viewpoint& viewpoint(int rank) const { return members_[rank].viewpoint(); }

  // `operands` has each rank's tensors, for one item after the other. Parties take turns at random.
  // Reductions are sums of bytes. Throws if the sites' calls do not fit each other.
  Cost Run(const Batch& batch, const std::vector<std::vector<Operand>>& operands,
           std::mt19937& random);

 private:
  void Add(int rank, const Placement& placement, const Window& window);
  void TryExchange(int rail, Cost& cost);

  std::deque<DeviceRoute> routes_;
  std::deque<Placement> placements_;
  std::deque<std::vector<StepCounters>> counters_;
  std::deque<ExchangeCounter> exchanged_;
  std::deque<Bytes> parts_;
  std::deque<Lane> members_;
  std::map<int, std::map<int, Lane>> rails_;  // Then by site.
  int64_t put_ = 0;
};

}  // namespace hvd

#endif  // HVD_TESTS_WINDOW_WORLD_H_
