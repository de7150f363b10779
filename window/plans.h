// Standing plans: how the members of a set within one host meet for a repeated collective without
// waking their agent. PlanBlock describes the words.
#ifndef HVD_WINDOW_PLANS_H_
#define HVD_WINDOW_PLANS_H_

#include <cstdint>
#include <optional>

#include "proto/shared_blocks.h"

namespace hvd {

struct PlanId {
  int slot = 0;
  uint16_t epoch = 0;

  uint32_t packed() const { return static_cast<uint32_t>(slot) << 16 | epoch; }
};

enum class Arrival { kRevoked, kWaiting, kCommitted };

inline constexpr int kPlanEpochShift = PlanBlock::kMaxMembers;
inline constexpr uint64_t kPlanSeatMask = (uint64_t{1} << kPlanEpochShift) - 1;

inline Arrival ArriveAtPlan(PlanBlock& block, PlanId plan, int seat, int seats) {
  std::atomic<uint64_t>& word = block.words[plan.slot].value;
  const uint64_t empty = uint64_t{plan.epoch} << kPlanEpochShift;
  const uint64_t full = empty | ((uint64_t{1} << seats) - 1);
  // Guesses the word's value. A load before the exchange would fetch the cache line twice.
  uint64_t seen = empty;
  uint64_t with_us = 0;
  do {
    if ((seen & ~kPlanSeatMask) != empty) return Arrival::kRevoked;
    with_us = seen | uint64_t{1} << seat;
  } while (!word.compare_exchange_weak(seen, with_us == full ? empty : with_us));
  if (with_us != full) return Arrival::kWaiting;
  const uint64_t position = block.order_length.fetch_add(1);
  block.order[position % PlanBlock::kOrderEntries].store((position + 1) << 32 | plan.packed());
  return Arrival::kCommitted;
}

// The packed id of the plan that was committed at this position, if one has been.
inline std::optional<uint32_t> CommittedPlan(const PlanBlock& block, uint64_t position) {
  const uint64_t entry = block.order[position % PlanBlock::kOrderEntries].load();
  if (entry >> 32 != static_cast<uint32_t>(position + 1)) return std::nullopt;
  return static_cast<uint32_t>(entry);
}

// A bit for each seat that waits at the plan.
inline uint64_t WaitingAtPlan(const PlanBlock& block, int slot) {
  return block.words[slot].value.load() & kPlanSeatMask;
}

// Returns a bit for each seat that was waiting. The use that they waited for is never committed.
inline uint64_t RevokePlan(PlanBlock& block, PlanId plan) {
  const uint64_t next = uint64_t{static_cast<uint16_t>(plan.epoch + 1)} << kPlanEpochShift;
  return block.words[plan.slot].value.exchange(next) & kPlanSeatMask;
}

}  // namespace hvd

#endif  // HVD_WINDOW_PLANS_H_
