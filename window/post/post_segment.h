// The shared memory of a host's post: a mailbox for each rank and, in a job of several hosts, the
// docks. It starts as zeros, and takes up memory only where it is used. Accesses are sequentially
// consistent, because threads sleep on a Bell until they see a change.
#ifndef HVD_WINDOW_POST_POST_SEGMENT_H_
#define HVD_WINDOW_POST_POST_SEGMENT_H_

#include <array>
#include <atomic>
#include <memory>

#include "platform/shared_memory.h"
#include "proto/post.h"
#include "proto/shared_blocks.h"

namespace hvd {

// A rank writes envelopes only into its own cells, and lends a cell to the addressee by pushing it
// onto that rank's inbox. So memory grows with the ranks, not with their pairs, and a rank that is
// killed at any point leaves nothing locked.
struct Mailbox {
  static constexpr int kPlainCells = 32;
  // These come with room for a piece. Together the pieces stay within a core's cache.
  static constexpr int kPieceCells = 8;
  static constexpr int kCells = kPlainCells + kPieceCells;
  static constexpr int64_t kPieceBytes = 64 << 10;

  // A host's cells are numbered from 1, mailbox after mailbox. 0 is none.
  struct alignas(kCacheLine) Cell {
    std::atomic<uint32_t> holder;  // The addressee's local rank plus one, until it has read this.
    uint32_t older;                // The cell that was pushed onto that inbox before this one.
    uint32_t length;
    char envelope[kMaxEnvelopeBytes];
  };

  alignas(kCacheLine) std::atomic<uint32_t> inbox;  // The newest cell. The owner takes all at once.
  // The owner must read its mail, even if it has nothing in flight. It clears this first.
  std::atomic<bool> summoned;
  alignas(kCacheLine) std::atomic<bool> out_of_cells;  // The owner wants to hear of a returned one.
  Cell cells[kCells];
  alignas(4096) std::byte pieces[kPieceCells][kPieceBytes];
};

// The slots through which shipments pass in one direction, a step in each. Steps are numbered
// through all shipments, and each has one producer and one consumer: a rank and the agent.
class DockRing {
 public:
  static constexpr int kSlots = 4;
  static constexpr int64_t kSlotBytes = 512 << 10;

  std::byte* slot(uint64_t step) { return slots_[step % kSlots]; }
  bool CanFill(uint64_t step) const { return phases_[step % kSlots].load() == Free(step); }
  void MarkFilled(uint64_t step) { phases_[step % kSlots].store(Free(step) + 1); }
  bool CanEmpty(uint64_t step) const { return phases_[step % kSlots].load() == Free(step) + 1; }
  void MarkEmptied(uint64_t step) { phases_[step % kSlots].store(Free(step + kSlots)); }

 private:
  static uint64_t Free(uint64_t step) { return step / kSlots * 2; }

  // How often each slot has been filled, plus how often it has been emptied.
  std::array<std::atomic<uint64_t>, kSlots> phases_;
  alignas(4096) std::byte slots_[kSlots][kSlotBytes];
};

// Where a host's ranks hand large tensors to one thread of their agent, and get them from it.
struct Dock {
  DockRing& ring(bool is_outbound) { return is_outbound ? outbound : inbound; }

  Bell bell;  // That thread sleeps here.
  DockRing outbound, inbound;
};

class PostSegment {
 public:
  static int64_t Bytes(int ranks, int hosts) {
    return ranks * sizeof(Mailbox) + (hosts > 1 ? kDocks * sizeof(Dock) : 0);
  }

  PostSegment(std::shared_ptr<SharedMemory> memory, int ranks)
      : memory_(std::move(memory)), ranks_(ranks) {}

  SharedMemory& memory() const { return *memory_; }
  int ranks() const { return ranks_; }
  Mailbox& mailbox(int local_rank) const {
    return reinterpret_cast<Mailbox*>(memory_->data())[local_rank];
  }
  Dock& dock(int index) const {
    return reinterpret_cast<Dock*>(memory_->data() + ranks_ * sizeof(Mailbox))[index];
  }

 private:
  std::shared_ptr<SharedMemory> memory_;
  int ranks_;
};

}  // namespace hvd

#endif  // HVD_WINDOW_POST_POST_SEGMENT_H_
