// The host of each rank, which an agent tells its ranks through shared memory. In a large job the
// table would not fit into a packet.
#ifndef HVD_WINDOW_HOST_TABLE_H_
#define HVD_WINDOW_HOST_TABLE_H_

#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "platform/fd.h"

namespace hvd {

absl::StatusOr<Fd> ShareHostTable(std::span<const int> host_of_rank);
absl::StatusOr<std::vector<int>> ReadHostTable(const Fd& table, int ranks);

}  // namespace hvd

#endif  // HVD_WINDOW_HOST_TABLE_H_
