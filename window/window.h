// A window is a ring of slots through which the members at one site pass tensors, a step per slot.
#ifndef HVD_WINDOW_WINDOW_H_
#define HVD_WINDOW_WINDOW_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "proto/records.h"
#include "proto/shared_blocks.h"

namespace hvd {

// Where the members of a process set are, as seen from one site. A site is a host or a GPU: the
// members at a site share a window. A member is an index into `ranks`, and a seat is an index among
// the members at one site.
struct Placement {
  std::vector<int> ranks;               // The members' global ranks, ascending.
  std::vector<int> site_ids;            // Ascending.
  std::vector<std::vector<int>> sites;  // The members at each site, ascending.
  int site = -1;                        // Our index in `sites`, or -1 if no member is here.

  static Placement Of(std::vector<int> ranks, std::span<const int> site_id_of_member, int site_id);
  static Placement OnHosts(std::vector<int> ranks, std::span<const int> host_of_rank, int host);

  int size() const { return static_cast<int>(ranks.size()); }
  const std::vector<int>& here() const { return sites[site]; }
  int size_here() const { return static_cast<int>(here().size()); }
  // Each returns -1 for a rank outside the set, and SeatOf() also for a rank at another site.
  int MemberOf(int rank) const;
  int SeatOf(int rank) const;  // An index into here().
  int SiteOf(int rank) const;
};

struct WindowShape {
  bool exchanged = false;   // Whether an agent passes each step on to other sites.
  int64_t chunk_bytes = 0;  // The most of a tensor that one step carries.
  int64_t slot_bytes = 0;
  int depth = 0;

  static WindowShape OnHost(const Placement& placement, const Geometry& geometry);
  static WindowShape OnDevice(const Placement& placement, const Geometry& geometry);
  int64_t bytes() const { return slot_bytes * depth; }
};

struct Window {
  WindowShape shape;
  std::byte* slots = nullptr;
  std::span<StepCounters> counters;  // By seat.
  ExchangeCounter* exchange = nullptr;

  std::byte* slot(uint64_t step) const { return slots + step % shape.depth * shape.slot_bytes; }
};

}  // namespace hvd

#endif  // HVD_WINDOW_WINDOW_H_
