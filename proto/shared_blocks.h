// The records that live in shared memory. All start as zeros. Unless a comment says otherwise,
// accesses are sequentially consistent, which a Bell requires of the conditions that it guards.
#ifndef HVD_PROTO_SHARED_BLOCKS_H_
#define HVD_PROTO_SHARED_BLOCKS_H_

#include <atomic>
#include <cstdint>

#include "platform/bell.h"
#include "proto/byte_ring.h"
#include "proto/request.h"

namespace hvd {

// The host's segment is a HostBlock, then a RankBlock for each local rank. ------------------------

enum class Ending : uint32_t { kNone, kShutDown, kFailed };

// In kReady, ranks already note when they submit: recording may start while a collective is in
// flight.
enum class TimelineState : uint32_t { kOff, kReady, kRecording };

struct HostBlock {
  // How many collectives a thread on this host is sleeping on. While it is 0, no progress thread is
  // woken, since on a busy host that would only interrupt training. The agent holds it above 0
  // where background work pays: in a job of several hosts, or with processors to spare.
  alignas(kCacheLine) std::atomic<uint32_t> demand;
  alignas(kCacheLine) std::atomic<bool> agent_asleep;
  alignas(kCacheLine) Bell exchanger_bell;
  Bell pinned_exchanger_bell;                      // For tensors on GPUs.
  alignas(kCacheLine) std::atomic<Ending> ending;  // Set after `cause`.
  std::atomic<uint32_t> host_updates;
  std::atomic<uint32_t> agent_ticks;    // Tells a stopped agent from one that has nothing to say.
  std::atomic<TimelineState> timeline;  // Read without ordering.
  std::atomic<uint32_t> timeline_answers;  // Raised after `timeline_error` is written.
  // A rank sets this before it releases the waits of GPU streams. From then on the counters of the
  // device lanes, and the bytes in their windows, mean nothing.
  std::atomic<bool> streams_released;
  char cause[4096];
  char timeline_error[1024];
};

struct RankBlock {
  static constexpr int kRecentNames = 8;

  alignas(kCacheLine) Bell caller_bell;  // Threads that wait for a collective sleep here.
  Bell progress_bell;                    // The progress thread sleeps here.
  alignas(kCacheLine) std::atomic<uint32_t> callers;  // Waiting threads. They move the bytes.
  std::atomic<bool> busy;                             // Whether any collective is in flight.
  // The program has been handed an error because the generation ended. If the process then exits
  // with an error too, that exit is a consequence and not a cause.
  std::atomic<bool> told_of_end;
  std::atomic<uint32_t> packets_taken;  // From the rank's socket, the welcome included.
  // For reports, and read without ordering: running totals, and the names last submitted.
  alignas(kCacheLine) std::atomic<uint64_t> submitted;
  std::atomic<uint64_t> submitted_bytes, waited_nanos;
  char recent[kRecentNames][96];
  // What the guards have found about this rank: see hvd_findings. Read without ordering.
  std::atomic<uint32_t> replica_differences, non_finite;
  std::atomic<float> straggler_cost, link_cost;
  char finding[240];
  ByteRing submissions;
  ByteRing schedule;
};

// A process set's segment is a PlanBlock, the lanes' counters and windows, then a HuddleBlock. ----

using Counter = std::atomic<uint64_t>;

// How many steps of a lane one party has finished, by stage. Only that party writes them.
struct alignas(kCacheLine) StepCounters {
  Counter put, combined, taken;
  Counter entered;  // On GPUs: how often the member has come to this lane from another set's.
};
struct alignas(kCacheLine) ExchangeCounter {
  Counter exchanged;
};

struct PlanBlock {
  static constexpr int kSlots = 8192;
  static constexpr int kMaxMembers = 48;
  // A rank can't lag by more than it has in flight, so an entry is never overwritten unread.
  static constexpr int kOrderEntries = 2 * kMaxInFlight;

  // One standing plan: its epoch in the high 16 bits, and a bit for each member that has arrived.
  // The last member to arrive clears those bits, which commits one use of the plan. The agent
  // revokes the plan by raising the epoch.
  struct alignas(64) Word {
    std::atomic<uint64_t> value;
  };
  Word words[kSlots];
  // The committed uses, in the order in which members carry them out. An entry holds the low half
  // of its position plus one in its high half, which tells a fresh entry from an old one.
  alignas(kCacheLine) std::atomic<uint64_t> order_length;
  alignas(kCacheLine) std::atomic<uint64_t> order[kOrderEntries];
};

static_assert(std::atomic<uint64_t>::is_always_lock_free);
static_assert(sizeof(HostBlock) == 5632 && sizeof(RankBlock) == 132992);
static_assert(sizeof(StepCounters) == kCacheLine && sizeof(PlanBlock) == (1 << 20) + kCacheLine);

}  // namespace hvd

#endif  // HVD_PROTO_SHARED_BLOCKS_H_
