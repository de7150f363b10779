#include <catch2/catch.hpp>
#include <cmath>

#include "backends/algorithms/backend.h"
#include "tests/backends/algorithms/memory_transport.h"
#include "tests/backends/conformance.h"
#include "tests/backends/numbers.h"

namespace hvd {
namespace {

// Tiny segments and rounds, so that small inputs take every path.
void CheckAlgorithms(int64_t tree_threshold_bytes, int largest_ring, std::vector<int> site_counts) {
  MemoryNetworks networks;
  const AlgorithmOptions options = {.tree_threshold_bytes = tree_threshold_bytes,
                                    .segment_bytes = 200,
                                    .round_bytes = 2500,
                                    .largest_ring = largest_ring,
                                    .largest_mesh = 0};
  CheckConformance(
      {.make = [&](const Site& site) { return MakeBackend(networks.Join(site), options); },
       .site_counts = std::move(site_counts),
       .large_bytes = 6007});
}

TEST_CASE("the tree conforms") { CheckAlgorithms(1 << 30, 16, {1, 2, 3, 4, 5, 6, 7, 8, 9}); }
TEST_CASE("the ring conforms") { CheckAlgorithms(0, 16, {1, 2, 3, 4, 5, 6, 7, 8, 9}); }
TEST_CASE("the two-dimensional ring conforms") { CheckAlgorithms(0, 3, {4, 5, 6, 7, 8, 9, 11}); }

// The most that any site needs for an allreduce, with the default options.
Traffic WorstTraffic(int sites, int64_t bytes) {
  MemoryNetworks networks;
  std::vector<Traffic> traffic(sites);
  RunSites(sites, Isolation::kThreads, [&](const Site& site) {
    const auto backend = MakeBackend(networks.Join(site, &traffic[site.index]), {});
    std::vector<float> data(bytes / 4, 1);
    Must(Must(backend->Open(site.MakeGroup("all")))
             ->Allreduce(data.data(), bytes / 4, DType::kFloat32, ReduceOp::kSum));
    Expect(data.front() == static_cast<float>(sites) && data.back() == data.front(), "the sum");
  });
  return {std::ranges::max(traffic, {}, &Traffic::connections).connections,
          std::ranges::max(traffic, {}, &Traffic::messages).messages,
          std::ranges::max(traffic, {}, &Traffic::bytes).bytes};
}

TEST_CASE("a site's connections and messages grow slowly with the number of sites") {
  const int sites = GENERATE(17, 64, 131);
  const Traffic small = WorstTraffic(sites, 1024);
  CHECK(small.connections <= std::log2(sites) + 7);
  CHECK(small.messages <= std::log2(sites) + 1);
  constexpr int64_t kLarge = 128 << 10;
  const Traffic large = WorstTraffic(sites, kLarge);
  CHECK(large.messages <= 4 * std::sqrt(sites) + 2);
  CHECK(large.bytes <= 2 * kLarge * (1 + 1 / std::sqrt(sites)));
}

TEST_CASE("a ring sends the least that an allreduce can") {
  CHECK(WorstTraffic(4, 1 << 20).bytes == (1 << 20) * 3 / 2);
}

TEST_CASE("in a reduce-scatter each site sends all but its own slice, once") {
  const int sites = GENERATE(2, 3, 7, 16, 37);
  const int64_t each = GENERATE(10, 10'000);
  const bool one_owner = GENERATE(false, true);
  std::vector<int64_t> offsets = {0};
  for (int site = 0; site < sites; ++site) {
    offsets.push_back(offsets.back() + (one_owner ? (site == 1) * 3 * each : each + site % 3));
  }
  MemoryNetworks networks;
  std::vector<Traffic> traffic(sites);
  RunSites(sites, Isolation::kThreads, [&](const Site& site) {
    const auto backend = MakeBackend(networks.Join(site, &traffic[site.index]), {});
    std::vector<int> data(offsets.back(), 1);
    Must(Must(backend->Open(site.MakeGroup("all")))
             ->ReduceScatter(data.data(), offsets, DType::kInt32, ReduceOp::kSum));
    Expect(std::all_of(data.begin() + offsets[site.index], data.begin() + offsets[site.index + 1],
                       [&](int sum) { return sum == sites; }),
           "the sums");
  });
  for (int site = 0; site < sites; ++site) {
    CHECK(traffic[site].bytes == 4 * (offsets.back() - (offsets[site + 1] - offsets[site])));
    if (each == 10 || sites > 16) CHECK(traffic[site].messages <= 2 * std::ceil(std::log2(sites)));
  }
}

TEST_CASE("the tree's bits do not depend on what a tensor is fused with") {
  MemoryNetworks networks;
  CHECK(7 == RunSites(7, Isolation::kThreads, [&](const Site& site) {
          const auto backend = MakeBackend(networks.Join(site), {});
          const auto all = Must(backend->Open(site.MakeGroup("all")));
          std::vector<float> data(100, 1.F / static_cast<float>(3 + site.index));
          Must(all->Allreduce(data.data(), 1, DType::kFloat32, ReduceOp::kSum));
          Must(all->Allreduce(&data[1], 99, DType::kFloat32, ReduceOp::kSum));
          Expect(std::ranges::count(data, data[0]) == 100, "one result");
          Expect(absl::IsInvalidArgument(
                     all->Allreduce(data.data(), 1, DType::kFloat32, ReduceOp::kAverage)),
                 "no Average of float32");
        }));
}

}  // namespace
}  // namespace hvd
