#ifndef HVD_WINDOW_SET_SEGMENT_H_
#define HVD_WINDOW_SET_SEGMENT_H_

#include <memory>
#include <span>
#include <vector>

#include "platform/shared_memory.h"
#include "proto/huddle_block.h"
#include "window/window.h"

namespace hvd {

// Rounds up to 64 KiB, the largest page in common use, because a GPU maps whole pages.
constexpr int64_t WholePages(int64_t bytes) { return RoundUp(bytes, 64 << 10); }

// The memory that an agent shares with a process set's members on its host. A lane is a window and
// an order in which the members use it. Lanes share no window, so no lane waits for another.
class SetSegment {
 public:
  enum class Lane {
    kScheduled,  // In the order of the schedule.
    kPlanned,    // In the order in which standing plans are committed.
    kHuddled,    // In the order of the set's huddles.
  };

  SetSegment(Placement placement, const Geometry& geometry, std::span<const int> host_of_rank);

  int64_t bytes() const { return bytes_; }
  void Attach(std::shared_ptr<SharedMemory> memory) { memory_ = std::move(memory); }

  SharedMemory& memory() const { return *memory_; }
  const Placement& placement() const { return placement_; }
  const Geometry& geometry() const { return geometry_; }
  // The local ranks of the members on this host, by seat.
  const std::vector<int>& local_ranks() const { return local_ranks_; }
  // How many ranks this host and the whole job have, in the set or not.
  int local_size() const { return local_size_; }
  int job_size() const { return job_size_; }
  PlanBlock& plans() const { return *reinterpret_cast<PlanBlock*>(memory_->data()); }
  // Null unless the set lies within this host.
  HuddleBlock* huddle() const;
  Window window(Lane lane) const;

 private:
  std::byte* counters(Lane lane) const;
  WindowShape shape(Lane lane) const;

  Placement placement_;
  Geometry geometry_;
  std::vector<int> local_ranks_;
  int local_size_ = 0, job_size_;
  int64_t counter_bytes_;
  std::vector<int64_t> slots_at_;  // The offset of each lane's slots, then that of the HuddleBlock.
  int64_t bytes_ = 0;
  std::shared_ptr<SharedMemory> memory_;
};

}  // namespace hvd

#endif  // HVD_WINDOW_SET_SEGMENT_H_
