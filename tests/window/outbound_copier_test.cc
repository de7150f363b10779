#include "window/outbound_copier.h"

#include <algorithm>
#include <catch2/catch.hpp>
#include <random>
#include <vector>

namespace hvd {
namespace {

// How many of so many copies stream, on a machine with these costs.
int CountStreamed(StoreChoice& choice, int copies, double ordinary, double streaming) {
  int count = 0;
  for (int i = 0; i < copies; ++i) {
    const bool streams = choice.StreamsNext();
    count += streams ? 1 : 0;
    choice.Note(streams ? streaming : ordinary);
  }
  return count;
}

TEST_CASE("the choice of stores follows the machine, and ignores one slow copy") {
  StoreChoice choice;
  CHECK(CountStreamed(choice, 640, 1, 2) == 10);
  CHECK(CountStreamed(choice, 1, 1000, 2) == 0);
  CHECK(CountStreamed(choice, 63, 1, 2) == 1);
  CHECK(CountStreamed(choice, 64, 5, 2) > 50);
  CHECK(CountStreamed(choice, 640, 5, 2) == 630);
  CountStreamed(choice, 64, 1, 2);
  CHECK(CountStreamed(choice, 640, 1, 2) == 10);
}

TEST_CASE("every way to copy moves exactly its bytes, at any alignment") {
  std::mt19937 random(7);
  std::vector<std::byte> source(12'000);
  std::ranges::generate(source, [&] { return static_cast<std::byte>(random() | 1); });
  for (int round = 0; round < 2000; ++round) {
    std::vector<std::byte> target(source.size());
    const auto to = static_cast<int64_t>(random() % 200);
    const auto bytes = static_cast<int64_t>(random() % 400);
    // Often just before the target within a page, where TensorView avoids memcpy().
    const uintptr_t lag =
        reinterpret_cast<uintptr_t>(&target[to]) - reinterpret_cast<uintptr_t>(source.data());
    const auto from = static_cast<int64_t>((lag - random() % 64) % 4096);
    std::vector<std::byte> expected = target;
    std::copy_n(&source[from], bytes, &expected[to]);
    if (round % 2 == 0) {
      CopyPastCaches(&target[to], &source[from], bytes);
    } else {
      TensorView{.data = source.data()}.Read(from, bytes, 1, &target[to]);
    }
    REQUIRE((target == expected));
  }
}

}  // namespace
}  // namespace hvd
