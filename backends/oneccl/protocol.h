// The packets between an agent and its hvd-oneccl process, whose standard input is their socket.
// The agent sends a Command. The worker may then use the store, and ends with kDone or kFailed.
#ifndef HVD_BACKENDS_ONECCL_PROTOCOL_H_
#define HVD_BACKENDS_ONECCL_PROTOCOL_H_

#include <cstdint>

#include "proto/types.h"

namespace hvd::oneccl {

enum class Verb : uint8_t { kOpen, kClose, kSum, kBroadcast, kAllgather, kAlltoall };

// Data lies in a shared segment, whose descriptor comes with a command whenever it has grown. The
// segment starts with two int64 for each site: the bytes to send to it, and then those to receive.
// Allgather and alltoall use them. Data to send follows; their results lie at `results_at`.
struct Command {
  Verb verb = Verb::kOpen;
  DType dtype = DType::kUint8;
  int32_t group = 0;
  int32_t sites = 0;
  int32_t position = 0;  // This site's for kOpen, and the root's for kBroadcast.
  int64_t count = 0;
  int64_t results_at = 0;
  int64_t segment_bytes = 0;
};

constexpr int64_t DataOffset(int64_t sites) { return (16 * sites + 63) / 64 * 64; }

// The first byte of a packet from the worker.
inline constexpr char kDone = 'd';
inline constexpr char kFailed = 'f';  // A message follows.
inline constexpr char kSet = 's';     // A key, a zero byte and a value follow.
inline constexpr char kGet = 'g';     // A key follows. The answer is this byte and the value.

}  // namespace hvd::oneccl

#endif  // HVD_BACKENDS_ONECCL_PROTOCOL_H_
