// hwloc is told that processors 0 and 1 are two nodes. The bindings are real.
#include "daemon/exchange/numa_placement.h"

#include <linux/mempolicy.h>
#include <sys/syscall.h>

#include <catch2/catch.hpp>
#include <filesystem>
#include <fstream>
#include <future>

#include "platform/process.h"
#include "platform/shared_memory.h"

namespace hvd {
namespace {

using Cpus = std::vector<int>;

struct TwoNodes {
  TwoNodes() {
    setenv("HWLOC_SYNTHETIC", "node:2 pu:1", 1);
    setenv("HWLOC_PLUGINS_PATH", "", 1);
    setenv("HWLOC_THISSYSTEM", "1", 1);
    std::filesystem::create_directory(card);
  }
  ~TwoNodes() {
    AllowCpus(before);
    std::filesystem::remove_all(card);
  }

  // This process stands for the rank.
  Cpus Place(const Cpus& given, const std::string& card_mask, const Cpus& rank) const {
    const NumaPlacement placement;
    std::ofstream(card / "local_cpus") << card_mask << "\n";
    AllowCpus(rank);
    return std::async(std::launch::async,
                      [&] {
                        AllowCpus(given);
                        placement.PlaceThread(card_mask.empty() ? card / "none" : card, self);
                        return AllowedCpus();
                      })
        .get();
  }

  const Cpus before = AllowedCpus();
  const bool has_both = before.size() > 1 && before[1] == 1;
  const std::vector<pid_t> self = {getpid()};
  const std::filesystem::path card =
      std::filesystem::temp_directory_path() / ("card-" + std::to_string(getpid()));
};

TEST_CASE_METHOD(TwoNodes,
                 "a thread goes to the card, else to the ranks, within what it was given") {
  if (!has_both) {
    WARN("Needs processors 0 and 1");
    return;
  }
  CHECK(Place({0, 1}, "2", {0}) == Cpus{1});
  CHECK(Place({0, 1}, "3", {0}) == Cpus{0});
  CHECK(Place({0, 1}, "", {1}) == Cpus{1});
  CHECK(Place({0, 1}, "", {0, 1}) == Cpus{0, 1});
  CHECK(Place({0}, "2", {1}) == Cpus{0});
}

TEST_CASE_METHOD(TwoNodes, "a window's policy holds for every process that maps it") {
  int mode = -1;
  if (!has_both || syscall(SYS_get_mempolicy, &mode, nullptr, 0, nullptr, 0) != 0) {
    WARN("Needs processors 0 and 1, and leave to set memory policies");
    return;
  }
  const auto window = *SharedMemory::Create(1 << 20);
  AllowCpus(Cpus{0});
  NumaPlacement().PlaceWindow({window->data(), 1 << 20}, self);
  const auto other = *SharedMemory::Map(Fd(dup(window->fd())), 1 << 20);
  std::array<uint64_t, 16> nodes{};
  syscall(SYS_get_mempolicy, &mode, nodes.data(), 1024, other->data(), MPOL_F_ADDR);
  CHECK(mode == MPOL_INTERLEAVE);
  CHECK(nodes[0] == 1);
}

}  // namespace
}  // namespace hvd
