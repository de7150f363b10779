// Which host an elastic job drops when a firewall makes its generations fail again and again.
#include <algorithm>
#include <catch2/catch.hpp>
#include <functional>
#include <numeric>

#include "rendezvous/membership.h"

namespace hvd::rendezvous {
namespace {

using Blocks = std::function<bool(int from, int to)>;
constexpr int kNobody = -1;
constexpr int kJobEnds = -2;

std::string NameOf(int host) { return std::string(1, static_cast<char>('a' + host)); }

// What each agent reports. All open a connection to host 0 for the tree, and of each two hosts the
// one with the greater address opens Gloo's. Only the opener sees that a connection is refused.
std::vector<Report> ReportsOf(const std::vector<int>& addresses, const Blocks& blocks) {
  const int hosts = static_cast<int>(addresses.size());
  std::vector<Report> reports(hosts);
  std::optional<Failure> first_cause;
  for (int from = 0; from < hosts; ++from) {
    for (int to = 0; to < hosts; ++to) {
      if (from == to || (to != 0 && addresses[from] < addresses[to])) continue;
      const bool works = !blocks(from, to);
      reports[from].connections.push_back({NameOf(to), true, works});
      if (works) reports[to].connections.push_back({NameOf(from), false, true});
      if (!works)
        first_cause = {Failure::Kind::kConnectionBroken, {{NameOf(to)}}, "", NameOf(from)};
    }
  }
  for (Report& report : reports) report.failure = first_cause;
  return reports;
}

// Runs a job with one worker on each host, in which every generation ends with `reports`. Returns
// the host that is dropped.
int Dropped(std::vector<Report> reports) {
  const int hosts = static_cast<int>(reports.size());
  Membership membership({.elastic = true}, "nonce");
  std::vector<int64_t> workers(hosts);
  std::iota(workers.begin(), workers.end(), 0);
  membership.Add(workers);
  for (int host = 0; host < hosts; ++host) membership.Connect(host, {NameOf(host)}, {});
  for (int generation = 1; generation < 20; ++generation) {
    Actions out;
    for (int host = 0; host < hosts; ++host) membership.Handle(host, Arrive{host}, {}, out);
    std::vector<int> lost;
    for (const News& news : out.news) {
      if (std::holds_alternative<Abandoned>(news)) return kJobEnds;
      if (const auto* it = std::get_if<WorkerLost>(&news))
        lost.push_back(static_cast<int>(it->worker));
    }
    if (!lost.empty()) {
      REQUIRE(lost.size() == 1);
      REQUIRE(generation == Suspicions::kFailuresInARow + 1);
      return lost[0];
    }
    for (int host = 0; host < hosts; ++host) {
      reports[host].generation = generation;
      membership.Handle(host, reports[host], {}, out);
    }
  }
  return kNobody;
}

void ForEachOrderOfAddresses(int hosts, const std::function<void(const std::vector<int>&)>& check) {
  std::vector<int> addresses(hosts);
  std::iota(addresses.begin(), addresses.end(), 0);
  do {
    CAPTURE(addresses);
    check(addresses);
  } while (std::ranges::next_permutation(addresses).found);
}

TEST_CASE("the host behind a firewall is dropped, wherever it is") {
  const int hosts = GENERATE(3, 4, 5);
  const bool inbound = GENERATE(true, false);
  for (int bad = 0; bad < hosts; ++bad) {
    CAPTURE(bad, inbound);
    ForEachOrderOfAddresses(hosts, [&](const std::vector<int>& addresses) {
      const std::vector<Report> reports =
          ReportsOf(addresses, [&](int from, int to) { return (inbound ? to : from) == bad; });
      // A host that happens to need no connection in that direction does no harm.
      REQUIRE(Dropped(reports) == (reports[0].failure ? bad : kNobody));
    });
  }
}

TEST_CASE("one end of a bad link is dropped") {
  const int one = GENERATE(0, 1, 2), other = 3;
  ForEachOrderOfAddresses(4, [&](const std::vector<int>& addresses) {
    const int dropped = Dropped(ReportsOf(addresses, [&](int from, int to) {
      return std::min(from, to) == one && std::max(from, to) == other;
    }));
    REQUIRE((dropped == one || dropped == other));
  });
}

TEST_CASE("of two hosts that can't connect, the one with rank 0 stays") {
  ForEachOrderOfAddresses(2, [](const std::vector<int>& addresses) {
    REQUIRE(Dropped(ReportsOf(addresses, [](int, int) { return true; })) == 1);
  });
}

TEST_CASE("a failure that is not about a connection counts against its suspects") {
  const auto all_report = [](const Failure& failure) {
    return Dropped(std::vector<Report>(3, {.failure = failure}));
  };
  CHECK(all_report({Failure::Kind::kHostError, {{"a"}}, "no memory"}) == 0);
  CHECK(all_report({Failure::Kind::kStalled, {{"b", 1}}, "host a waits"}) == 1);
  CHECK(all_report({Failure::Kind::kStalled, {{"b", 1}, {"c", 2}}}) == 2);
  CHECK(all_report({.details = "text that names host b"}) == kJobEnds);
}

TEST_CASE("a library that names no peer does not get its own host dropped") {
  const Failure lost{.kind = Failure::Kind::kConnectionBroken, .reporter = "a"};
  std::vector<Report> reports(4, {.failure = lost});
  CHECK(Dropped(reports) == kJobEnds);

  const int bad = GENERATE(0, 1, 2, 3);
  const bool inbound = GENERATE(true, false);
  for (int from = 0; from < 4; ++from) {
    for (const int to : {(from + 1) % 4, (from + 2) % 4}) {  // The agents' probes.
      reports[from].connections.push_back({NameOf(to), true, (inbound ? to : from) != bad});
    }
  }
  CHECK(Dropped(reports) == bad);
}

}  // namespace
}  // namespace hvd::rendezvous
