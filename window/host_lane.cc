#include "window/host_lane.h"

#include <algorithm>
#include <limits>

namespace hvd {

HostLane::HostLane(const Placement& placement, const Window& window, int seat)
    : viewpoint_{&placement, window.shape, seat}, window_(window) {}

uint64_t HostLane::Enqueue(Transfers transfers) {
  for (std::unique_ptr<Transfer>& transfer : transfers) {
    enqueued_ += transfer->steps();
    transfers_.push_back(std::move(transfer));
  }
  return enqueued_;
}

bool HostLane::Advance() {
  if (idle()) return false;
  const bool put = TryPut();
  const bool combined = TryCombine();
  const bool took = TryTake();
  if (!put && !combined && !took) return false;
  // Step() stores the counters with release order, which is cheap. The caller rings bells next, and
  // Bell needs those stores to precede its own load in the sequentially consistent order.
  std::atomic_thread_fence(std::memory_order_seq_cst);
  return true;
}

void HostLane::Step(Cursor& cursor, std::atomic<uint64_t> StepCounters::*counter) {
  if (++cursor.within == At(cursor).steps()) {
    cursor.within = 0;
    ++cursor.transfer;
  }
  (window_.counters[viewpoint_.seat].*counter).store(++cursor.step, std::memory_order_release);
}

bool HostLane::OthersReached(Slowest& slowest, uint64_t steps) const {
  if (slowest.known >= steps) return true;
  uint64_t lowest = std::numeric_limits<uint64_t>::max();
  for (int seat = 0; seat < window_.counters.size(); ++seat) {
    if (seat == viewpoint_.seat) continue;
    lowest = std::min(lowest, (window_.counters[seat].*slowest.counter).load());
    if (lowest < steps) return false;
  }
  slowest.known = lowest;
  return true;
}

bool HostLane::TryPut() {
  if (put_.step == enqueued_) return false;
  if (put_.step >= window_.shape.depth) {
    const uint64_t slot_is_free = put_.step - window_.shape.depth + 1;
    if (taken_.step < slot_is_free || !OthersReached(others_taken_, slot_is_free)) return false;
  }
  At(put_).Put(put_.within, window_.slot(put_.step), mover_);
  Step(put_, &StepCounters::put);
  return true;
}

bool HostLane::TryCombine() {
  if (combined_.step == put_.step) return false;
  const Transfer& transfer = At(combined_);
  if (transfer.combines()) {
    if (!OthersReached(others_put_, combined_.step + 1)) return false;
    transfer.Combine(combined_.within, window_.slot(combined_.step), mover_);
  }
  Step(combined_, &StepCounters::combined);
  return true;
}

bool HostLane::TryTake() {
  if (taken_.step == combined_.step) return false;
  const bool ready = window_.shape.exchanged ? window_.exchange->exchanged.load() > taken_.step
                                             : OthersReached(others_combined_, taken_.step + 1);
  if (!ready) return false;
  At(taken_).Take(taken_.within, window_.slot(taken_.step), mover_);
  Step(taken_, &StepCounters::taken);
  if (taken_.within == 0) transfers_.pop_front();
  return true;
}

}  // namespace hvd
