#include "backends/tcp/paths.h"

#include <catch2/catch.hpp>

#include "absl/strings/str_cat.h"

namespace hvd {
namespace {

using Names = std::vector<std::string>;

Interface Card(const std::string& name, int network, int host, int gigabits) {
  return {name, absl::StrCat("10.", network, ".0.", host), absl::StrCat("10.", network, ".0.0/16"),
          gigabits * 1000, true};
}

Names Offered(const std::vector<Interface>& all, const TcpOptions& options = {}) {
  Names names;
  const std::vector<Interface> offer = OfferInterfaces(all, "10.0.0.1", options).value();
  for (const Interface& it : offer) names.push_back(it.name);
  return names;
}

TEST_CASE("a host offers its main interface, and hardware that is no slower") {
  Interface bridge = Card("docker0", 5, 1, 100);
  bridge.has_hardware = false;
  std::vector<Interface> all = {Card("slow", 1, 1, 1),
                                Card("main", 0, 1, 25),
                                Card("fast", 2, 1, 100),
                                Card("fast", 3, 1, 100),
                                Card("same-subnet", 2, 7, 100),
                                Card("equal", 4, 1, 25),
                                bridge,
                                {"v6", "fd00::1", "fd00::/64", 100'000, true}};
  CHECK(Offered(all) == Names{"main", "fast", "equal"});
  CHECK(Offered(all, {.main_interface_only = true}) == Names{"main"});
  CHECK(Offered(all, {.interfaces = {"docker0", "absent", "slow"}}) == Names{"docker0", "slow"});
  CHECK_THAT(OfferInterfaces(all, "10.0.0.1", {.interfaces = {"a", "b"}}).status().ToString(),
             Catch::Contains("named a or b"));
  all[1].megabits = 0;  // As on loopback.
  CHECK(Offered(all) == Names{"main"});
}

TEST_CASE("the slower end of a path decides its number of connections") {
  const auto connections = [](int ours, int theirs, const TcpOptions& options = {}) {
    return PlanPaths(std::vector{Card("a", 0, 1, ours)}, std::vector{Card("b", 0, 2, theirs)},
                     options)
        .at(0)
        .connections;
  };
  CHECK(connections(0, 100) == 1);
  CHECK(connections(10, 10) == 1);
  CHECK(connections(100, 25) == 3);
  CHECK(connections(400, 400) == 16);
  CHECK(connections(400, 400, {.connections = 2}) == 2);
}

TEST_CASE("further paths are guessed by subnet, and named ones are paired in order") {
  const std::vector ours = {Card("a", 0, 1, 1), Card("b", 1, 1, 100), Card("c", 2, 1, 100),
                            Card("d", 3, 1, 100)};
  const std::vector theirs = {Card("a", 9, 2, 1), Card("b", 3, 1, 100), Card("c", 1, 2, 100)};
  const auto planned = [&](const TcpOptions& options) {
    Names words;
    for (const TcpPath& path : PlanPaths(ours, theirs, options)) {
      words.push_back(path.address + (path.required ? "" : "?"));
    }
    return words;
  };
  CHECK(planned({}) == Names{"10.0.0.1", "10.1.0.1?"});
  CHECK(planned({.interfaces = {"a", "b", "c", "d"}}) == Names{"10.0.0.1", "10.1.0.1", "10.2.0.1"});
}

TEST_CASE("only the fastest paths that connect are kept, unless they were named") {
  const std::vector<TcpPath> paths = {{.megabits = 1}, {.megabits = 25}, {.megabits = 25}};
  using Flags = std::vector<bool>;
  CHECK(KeepPaths(paths, {true, true, true}, {}) == Flags{false, true, true});
  CHECK(KeepPaths(paths, {true, false, true}, {}) == Flags{false, false, true});
  CHECK(KeepPaths(paths, {true, false, false}, {}) == Flags{true, false, false});
  CHECK(KeepPaths(paths, {true, true, true}, {.interfaces = {"a"}}) == Flags{true, true, true});
}

TEST_CASE("threads follow the speed, and leave most processors to training") {
  const std::vector fast = {Card("a", 0, 1, 50), Card("b", 1, 1, 50)};
  CHECK(ThreadsFor(std::vector{Card("a", 0, 1, 0)}, 64, {}) == 1);
  CHECK(ThreadsFor(fast, 64, {}) == 7);
  CHECK(ThreadsFor(fast, 64, {.encrypt = true}) == 15);
  CHECK(ThreadsFor(fast, 8, {}) == 2);
  CHECK(ThreadsFor(fast, 2, {}) == 1);
  CHECK(ThreadsFor(fast, 2, {.threads = 3}) == 3);
}

}  // namespace
}  // namespace hvd
