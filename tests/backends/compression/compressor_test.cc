#include "backends/compression/compressor.h"

#include <catch2/catch.hpp>
#include <cmath>

#include "backends/algorithms/backend.h"
#include "tests/backends/algorithms/memory_transport.h"

namespace hvd {
namespace {

// Five sites make a two-dimensional ring with rows of unequal length, and three a plain ring.
void OnSites(int count, const std::function<void(int, Collectives&, const Traffic&)>& body) {
  MemoryNetworks networks;
  REQUIRE(count == RunSites(count, Isolation::kThreads, [&](const Site& site) {
            Traffic traffic;
            const auto backend = MakeBackend(networks.Join(site, &traffic), {.largest_ring = 3});
            body(site.index, *Must(backend->Open(site.MakeGroup("all"))), traffic);
          }));
}

// The largest rounding error, as a share of a block's largest value.
double Precision(Compression compression) {
  if (compression == Compression::kInt8) return 0.501 / 127;
  return compression == Compression::kFloat16 ? 0x1p-11 : 0x1p-8;
}

TEST_CASE("a block keeps its precision at any magnitude") {
  const auto compression =
      GENERATE(Compression::kFloat16, Compression::kBfloat16, Compression::kInt8);
  const float magnitude = GENERATE(0.F, 1e-35F, 1e-9F, 1.F, 65536.F, 1e38F);
  Block block;
  for (int i = 0; i < kBlockFloats; ++i) block[i] = magnitude * static_cast<float>(std::sin(i));
  std::vector<std::byte> wire(EncodedBytes(compression));
  Encode(compression, block, wire.data());
  const Block decoded = Decode(compression, wire.data());
  CHECK(std::ranges::equal(block, decoded, [&](double a, double b) {
    return std::abs(a - b) <= magnitude * Precision(compression);
  }));
}

TEST_CASE("fused tensors keep their own scales, and small ones stay exact") {
  const auto compression =
      GENERATE(Compression::kFloat16, Compression::kBfloat16, Compression::kInt8);
  const int sites = GENERATE(3, 5);
  OnSites(sites, [&](int site, Collectives& all, const Traffic&) {
    const std::vector<Compressor::Piece> pieces = {
        {"huge", 1100, 0, 1100}, {"loss", 3, 0, 3}, {"tiny", 9000, 100, 2001}, {"", 1, 0, 1}};
    const std::vector<double> magnitudes = {1e6, 1001, 1e-9, 16385};
    const auto value = [&](size_t p, int64_t i) {
      return magnitudes[p] * (p % 2 ? 1 : std::sin(i));
    };
    std::vector<float> data;
    for (size_t p = 0; p < pieces.size(); ++p) {
      for (int64_t i = 0; i < pieces[p].count; ++i) {
        data.push_back(static_cast<float>(value(p, i) * (site + 1)));
      }
    }
    Must(Compressor(compression).Sum(all, data.data(), pieces));
    const int factor = sites * (sites + 1) / 2;
    auto sum = data.begin();
    for (size_t p = 0; p < pieces.size(); ++p) {
      const double bound = p % 2 ? 0 : sites * factor * magnitudes[p] * Precision(compression);
      for (int64_t i = 0; i < pieces[p].count; ++i) {
        Expect(std::abs(*sum++ - value(p, i) * factor) <= bound, "a sum within its bound");
      }
    }
  });
}

TEST_CASE("the bytes counted as saved are missing from the wire") {
  const auto compression =
      GENERATE(Compression::kFloat16, Compression::kBfloat16, Compression::kInt8);
  OnSites(2, [&](int, Collectives& all, const Traffic& traffic) {
    std::vector<float> data(1 << 15);
    const Compressor::Piece piece = {"t", 1 << 15, 0, 1 << 15};
    Compressor compressor(compression);
    Must(compressor.Sum(all, data.data(), {&piece, 1}));
    Expect(compressor.bytes() == 1 << 17, "the tensor's size");
    Expect(traffic.bytes == compressor.bytes() - compressor.bytes_saved(), "equal counts");
    Expect(traffic.bytes < compressor.bytes() * (compression == Compression::kInt8 ? 26 : 51) / 100,
           "a quarter or a half");
  });
}

TEST_CASE("error feedback delivers what 8 bits round away, however a tensor is cut") {
  const int sites = GENERATE(1, 3, 5);
  OnSites(sites, [&](int, Collectives& all, const Traffic&) {
    constexpr int64_t kCount = 1500;
    constexpr int kSteps = 200;
    constexpr float kSmall = 0.001F;  // An eighth of its block's rounding step.
    for (const absl::string_view name : {"gradient", ""}) {
      Compressor compressor(Compression::kInt8);
      std::vector<double> totals(kCount);
      for (int step = 0; step < kSteps; ++step) {
        std::vector<float> data(kCount, kSmall);
        for (int64_t i = 0; i < kCount; i += 10) data[i] = 1;
        const int64_t cut = 100 + step % 7 * 100;
        const Compressor::Piece head = {name, kCount, 0, cut};
        const Compressor::Piece tail = {name, kCount, cut, kCount - cut};
        Must(compressor.Sum(all, data.data(), {&head, 1}));
        Must(compressor.Sum(all, &data[cut], {&tail, 1}));
        for (int64_t i = 0; i < kCount; ++i) totals[i] += data[i];
      }
      for (int64_t i = 1; i < kCount; i += 10) {
        const double share = totals[i] / (kSmall * kSteps * sites);
        Expect(name.empty() ? share == 0 : std::abs(share - 1) < 0.1, "all of it, given a name");
      }
    }
  });
}

TEST_CASE("a reduce-scatter is compressed, and feeds its rounding errors back") {
  const int sites = GENERATE(2, 3, 5);
  OnSites(sites, [&](int site, Collectives& all, const Traffic& traffic) {
    // Each site gets a run of a gradient, a run that is too short to compress, and padding.
    constexpr int64_t kLong = 1024, kShort = 5, kPadding = 3, kSlice = kLong + kShort + kPadding;
    constexpr int kSteps = 200;
    constexpr float kSmall = 0.001F;  // An eighth of its block's rounding step.
    std::vector<Compressor::Piece> pieces;
    std::vector<int64_t> offsets = {0};
    for (int at = 0; at < sites; ++at) {
      pieces.push_back({"gradient", sites * kLong, at * kLong, kLong});
      pieces.push_back({"other", 1 << 20, at * kShort, kShort});
      pieces.push_back({.count = kPadding});
      offsets.push_back(offsets.back() + kSlice);
    }
    Compressor compressor(Compression::kInt8);
    std::vector<double> totals(kSlice);
    for (int step = 0; step < kSteps; ++step) {
      std::vector<float> data(offsets.back());
      for (size_t i = 0; i < data.size(); ++i) data[i] = i % kSlice % 10 == 0 ? 1 : kSmall;
      Must(compressor.SumScattered(all, data.data(), pieces, offsets, site));
      for (int64_t i = 0; i < kSlice; ++i) totals[i] += data[offsets[site] + i];
    }
    for (int64_t i = 1; i < kLong; i += 10) {
      Expect(std::abs(totals[i] / (kSmall * kSteps * sites) - 1) < 0.1, "all that was rounded off");
    }
    Expect(std::abs(totals[kLong] / (kSmall * kSteps * sites) - 1) < 1e-6, "an exact short run");
    const int64_t slice_bytes =
        kLong / kBlockFloats * EncodedBytes(Compression::kInt8) + 4 * kShort;
    Expect(traffic.bytes == kSteps * (sites - 1) * slice_bytes, "each other slice once");
  });
}

TEST_CASE("an overflow reaches every site, and is gone in the next step") {
  const auto compression =
      GENERATE(Compression::kFloat16, Compression::kBfloat16, Compression::kInt8);
  OnSites(3, [&](int site, Collectives& all, const Traffic&) {
    Compressor compressor(compression);
    for (int step = 0; step < 4; ++step) {
      std::vector<float> data(2000, 1);
      if (site == 1 && step == 2) data[300] = INFINITY;
      const Compressor::Piece piece = {"t", 2000, 0, 2000};
      Must(compressor.Sum(all, data.data(), {&piece, 1}));
      Expect(std::isfinite(data[300]) == (step != 2), "an overflow in that step alone");
      Expect(std::abs(data[0] - 3) < 0.01, "other blocks unharmed");
    }
  });
}

}  // namespace
}  // namespace hvd
