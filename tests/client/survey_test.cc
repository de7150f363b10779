#include "client/api/survey.h"

#include <catch2/catch.hpp>
#include <cmath>
#include <cstring>
#include <random>
#include <vector>

#include "client/api/input_scan.h"

namespace hvd {
namespace {

struct Format {
  DType dtype;
  uint64_t largest, infinity, sign;
};

TEST_CASE("one number that is not finite is found at every place, and the largest is not one") {
  const Format format = GENERATE(
      Format{DType::kFloat16, 0x7BFF, 0x7C00, 0x8000},
      Format{DType::kBfloat16, 0x7F7F, 0x7F80, 0x8000},
      Format{DType::kFloat32, 0x7F7F'FFFF, 0x7F80'0000, 0x8000'0000},
      Format{DType::kFloat64, 0x7FEF'FFFF'FFFF'FFFF, 0x7FF0'0000'0000'0000, uint64_t{1} << 63});
  const size_t width = SizeOf(format.dtype);
  const size_t count = GENERATE(1, 8, 37, 64);
  std::vector<std::byte> bytes(count * width);
  const auto put = [&](size_t place, uint64_t bits) {
    std::memcpy(&bytes[place * width], &bits, width);
  };
  for (size_t place = 0; place < count; ++place) put(place, format.largest | format.sign);
  REQUIRE(AreFinite(bytes, format.dtype));
  for (size_t place = 0; place < count; ++place) {
    for (const uint64_t bits : {format.infinity, format.infinity | format.sign | 1}) {
      put(place, bits);
      CHECK_FALSE(AreFinite(bytes, format.dtype));
      CHECK(AreFinite(bytes, DType::kInt16));
    }
    put(place, format.largest);
  }
}

TEST_CASE("a checksum changes with any bit, and with the order of two words") {
  std::mt19937 random(0);  // NOLINT: Seeded, so that a failure repeats.
  std::vector<uint32_t> words(37);
  for (uint32_t& word : words) word = random();
  const auto checksum = [&] { return Checksum(std::as_bytes(std::span(words))); };
  const uint64_t original = checksum();
  for (size_t place = 0; place < words.size(); ++place) {
    for (int bit = 0; bit < 32; ++bit) {
      words[place] ^= 1U << bit;
      CHECK(checksum() != original);
      words[place] ^= 1U << bit;
    }
    for (size_t other = 0; other < place; ++other) {
      std::swap(words[place], words[other]);
      CHECK(checksum() != original);
      std::swap(words[place], words[other]);
    }
  }
}

TEST_CASE("a scan reads only a tensor's own elements, up to its limit") {
  std::vector<float> values(12);
  values[5] = NAN;
  const auto sightings = [&](std::vector<int64_t> shape, std::vector<int64_t> strides,
                             size_t limit) {
    const hvd_tensor tensor{values.data(), shape.data(), strides.data(), 2, HVD_FLOAT32, HVD_CPU};
    InputScan scan;
    scan.Limit(limit);
    scan.Scan({.kind = HVD_ALLREDUCE, .name = "gradient", .tensor_count = 1, .inputs = &tensor});
    hvd_sighting sighting{};
    return scan.Take({&sighting, 1});
  };
  CHECK(sightings({3, 4}, {4, 1}, 48) == 1);
  CHECK(sightings({4, 3}, {1, 4}, 48) == 1);
  CHECK(sightings({3, 4}, {4, 1}, 20) == 0);
  CHECK(sightings({2, 5}, {6, 1}, 48) == 0);  // The NaN lies between its rows.
  CHECK(sightings({3, 4}, {0, 1}, 48) == 0);
}

}  // namespace
}  // namespace hvd
