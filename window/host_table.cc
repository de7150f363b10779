#include "window/host_table.h"

#include <cstring>

#include "platform/shared_memory.h"
#include "platform/status_macros.h"

namespace hvd {

absl::StatusOr<Fd> ShareHostTable(std::span<const int> host_of_rank) {
  HVD_ASSIGN_OR_RETURN(const auto memory, SharedMemory::Create(host_of_rank.size_bytes()));
  std::memcpy(memory->data(), host_of_rank.data(), host_of_rank.size_bytes());
  return memory->TakeFd();
}

absl::StatusOr<std::vector<int>> ReadHostTable(const Fd& table, int ranks) {
  HVD_ASSIGN_OR_RETURN(const auto memory, SharedMemory::Map(table, ranks * sizeof(int)));
  const auto* hosts = reinterpret_cast<const int*>(memory->data());
  return std::vector<int>(hosts, hosts + ranks);
}

}  // namespace hvd
