#include <catch2/catch.hpp>

#include "client/bootstrap/node_lists.h"
#include "launcher/options/hosts.h"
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

TEST_CASE("a host's name with very many ranges is refused, and does not overflow the stack") {
  std::string name = "n";
  for (int range = 0; range < 200'000; ++range) name += "[1]";
  CHECK_THAT(launcher::ParseHosts(name).status().ToString(), Catch::Contains("is too long"));
}

TEST_CASE("absurd numbers make Open MPI's list of nodes malformed") {
  CHECK(SecondOpenMpiNode("head,gpu[2:7-9,12].lan@0(5)") == "gpu07.lan");
  CHECK(SecondOpenMpiNode("n[2000000000:1-2]").empty());
  CHECK(SecondOpenMpiNode("n[-2000000000:1-2]").empty());
  CHECK(SecondOpenMpiNode("n[1:9223372036854775807-1]").empty());
}

}  // namespace hvd::fuzz
