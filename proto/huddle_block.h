// The part of a process set's segment in which its members huddle. window/huddle.h has the
// protocol.
#ifndef HVD_PROTO_HUDDLE_BLOCK_H_
#define HVD_PROTO_HUDDLE_BLOCK_H_

#include <atomic>
#include <cstddef>
#include <cstdint>

#include "proto/byte_ring.h"

namespace hvd {

// What one member brings to one huddle. The others read it only once all have arrived.
struct alignas(kCacheLine) Card {
  static constexpr int kCallBytes = 4092;
  static constexpr int kParcelBytes = 4096;

  uint32_t request_bytes;
  char call[kCallBytes];  // The encoded request, then the member's row counts.
  std::byte parcel[kParcelBytes];
};

// Two cards for each member follow it, which the member uses in turn.
struct HuddleBlock {
  // Of all huddles so far, less the withdrawals. Each huddle takes one from every member.
  alignas(kCacheLine) std::atomic<uint64_t> arrivals;
  // How many members have collectives that wait for the agent or at a plan.
  alignas(kCacheLine) std::atomic<uint32_t> elsewhere;
  std::atomic<bool> closed;  // The agent wants to see every collective.

  static constexpr int64_t Bytes(int members) {
    return sizeof(HuddleBlock) + int64_t{2} * members * sizeof(Card);
  }
};

static_assert(sizeof(Card) == 8192 && sizeof(HuddleBlock) == 2 * kCacheLine);

}  // namespace hvd

#endif  // HVD_PROTO_HUDDLE_BLOCK_H_
