#include <catch2/catch.hpp>

#include "tests/fuzz/targets.h"

namespace hvd::fuzz {

TEST_CASE("each fuzz target accepts its seeds, and its properties hold for their prefixes") {
  for (const Target& target : AllTargets()) {
    CAPTURE(target.name);
    CHECK(!target.seeds.empty());
    for (const std::string& seed : target.seeds) {
      CAPTURE(&seed - target.seeds.data());
      CHECK(target.check(seed));
      for (size_t size = 0; size < seed.size(); ++size) target.check({seed.data(), size});
    }
  }
}

}  // namespace hvd::fuzz
