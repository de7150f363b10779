#ifndef HVD_WINDOW_HOST_LANE_H_
#define HVD_WINDOW_HOST_LANE_H_

#include <cstdint>
#include <deque>
#include <memory>

#include "window/host_mover.h"
#include "window/transfer.h"

namespace hvd {

// Runs one member's queue of transfers through a window in host memory. It never blocks, and
// members need not be in lockstep: each stage goes as far as the other members' counters allow. For
// one thread at a time.
class HostLane {
 public:
  HostLane(const Placement& placement, const Window& window, int seat);

  const Viewpoint& viewpoint() const { return viewpoint_; }
  // Returns what taken() will be once `transfers` are done.
  uint64_t Enqueue(Transfers transfers);
  // Does at most one step of each stage. Returns whether it did any, and so changed a counter.
  bool Advance();
  uint64_t taken() const { return taken_.step; }
  bool idle() const { return taken_.step == enqueued_; }

 private:
  struct Cursor {
    uint64_t step = 0;      // Steps finished since the lane began.
    uint64_t transfer = 0;  // Transfers finished since the lane began.
    int64_t within = 0;     // Steps finished in the current transfer.
  };
  // Caches the lowest value of one counter among the other members. Reading their cache lines is
  // slow, so they are read again only when `known` is too low to go on.
  struct Slowest {
    std::atomic<uint64_t> StepCounters::*counter;
    uint64_t known = 0;
  };

  const Transfer& At(const Cursor& cursor) const {
    return *transfers_[cursor.transfer - taken_.transfer];
  }
  void Step(Cursor& cursor, std::atomic<uint64_t> StepCounters::*counter);
  bool OthersReached(Slowest& slowest, uint64_t steps) const;
  bool TryPut();
  bool TryCombine();
  bool TryTake();

  const Viewpoint viewpoint_;
  const Window window_;
  HostMover mover_;
  std::deque<std::unique_ptr<Transfer>> transfers_;
  uint64_t enqueued_ = 0;
  Cursor put_, combined_, taken_;
  Slowest others_put_{&StepCounters::put};
  Slowest others_combined_{&StepCounters::combined};
  Slowest others_taken_{&StepCounters::taken};
};

}  // namespace hvd

#endif  // HVD_WINDOW_HOST_LANE_H_
