#include "rendezvous/excerpt.h"

#include <catch2/catch.hpp>
#include <functional>
#include <random>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "rendezvous/tree_shape.h"
#include "rendezvous/wire.h"

namespace hvd::rendezvous {
namespace {

using Naming = std::function<std::string(int host)>;

std::string Numbered(int host) { return absl::StrFormat("gpu%03d.rack1", host); }
std::string Scattered(int host) { return absl::StrFormat("pod-%08x", host * 2654435761U); }

// The numbers in `host_of_rank` must first appear in ascending order.
std::shared_ptr<Generation> MakeGeneration(const std::vector<int>& host_of_rank,
                                           const Naming& name) {
  auto generation = std::make_shared<Generation>(
      Generation{.number = 7, .nonce = "nonce", .settings = {{"HVD_X", "\xff"}}});
  for (int rank = 0; rank < std::ssize(host_of_rank); ++rank) {
    const int host = host_of_rank[rank];
    if (host == std::ssize(generation->hosts)) {
      generation->hosts.push_back(
          {name(host), absl::StrCat("10.0.", host / 256, ".", host % 256), 40000 + host});
    }
    generation->hosts[host].ranks.push_back(rank);
    generation->hosts[host].workers.push_back(rank + 5);
  }
  return generation;
}

std::vector<int> EightEach(int hosts, bool dealt_round) {
  std::vector<int> host_of_rank(8 * hosts);
  for (int rank = 0; rank < 8 * hosts; ++rank) {
    host_of_rank[rank] = dealt_round ? rank % hosts : rank / 8;
  }
  return host_of_rank;
}

TEST_CASE("an agent's bytes of the roster do not grow with the hosts") {
  const bool dealt_round = GENERATE(false, true), numbered = GENERATE(true, false);
  for (const int hosts : {256, 4096}) {
    const auto generation =
        MakeGeneration(EightEach(hosts, dealt_round), numbered ? Numbered : Scattered);
    const ExcerptWriter writer(generation);
    size_t most = 0;
    for (int host = 1; host < hosts; ++host) {
      most = std::max(most, writer.NoticeFor(host).ByteSizeLong());
    }
    CHECK(most < 512);
    CHECK(writer.NoticeFor(0).ByteSizeLong() < 512 + (numbered ? 0 : 16 * hosts));
    wire::Notice whole;
    Encode(Formed{generation}, whole);
    CHECK(whole.ByteSizeLong() > 50 * hosts);
  }
}

TEST_CASE("an excerpt has all ranks, and the hosts that its agent connects to") {
  std::mt19937 random(1);
  const std::vector<std::string> odd = {"",      "9",    "n09",          "n10",
                                        "n099",  "n100", "a1b9",         "a1b10",
                                        "a2b10", "\xff", "n99999999999", "n100000000000"};
  const std::vector<Naming> namings = {Numbered, Scattered,
                                       [](int host) { return absl::StrCat("127.0.0.", host); },
                                       [&](int host) { return odd[host % odd.size()]; }};
  for (int round = 0; round < 60; ++round) {
    std::vector<int> host_of_rank = {0};
    for (int hosts = 1, ranks = static_cast<int>(random() % 400); ranks > 0; --ranks) {
      const int last = host_of_rank.back();
      const std::array choices = {last, (last + 1) % hosts, hosts,
                                  static_cast<int>(random() % hosts)};
      host_of_rank.push_back(choices[random() % choices.size()]);
      hosts = std::max(hosts, host_of_rank.back() + 1);
    }
    const auto whole = MakeGeneration(host_of_rank, namings[round % namings.size()]);
    const int hosts = static_cast<int>(whole->hosts.size());
    for (const int own : {0, static_cast<int>(random() % hosts)}) {
      const Generation part = ReadExcerpt(ExcerptWriter(whole).NoticeFor(own).excerpt()).value();
      REQUIRE((part.number == 7 && part.nonce == "nonce" && part.settings == whole->settings));
      REQUIRE(part.hosts.size() == hosts);
      REQUIRE(part.hosts[own].workers == whole->hosts[own].workers);
      const std::vector<int> probed = ProbedHosts(own, hosts);
      for (int host = 0; host < hosts; ++host) {
        const Host &got = part.hosts[host], &sent = whole->hosts[host];
        REQUIRE(got.ranks == sent.ranks);
        const bool is_contact = host == own || PlaceInTree(own, hosts).parent == host ||
                                PlaceInTree(host, hosts).parent == own ||
                                std::ranges::count(probed, host) > 0;
        REQUIRE(got.address == (is_contact ? sent.address : ""));
        REQUIRE(got.port == (is_contact ? sent.port : 0));
        if (is_contact || own == 0 || !got.name.empty()) REQUIRE(got.name == sent.name);
      }
    }
  }
}

TEST_CASE("a malformed excerpt is refused") {
  wire::Notice::Excerpt excerpt =
      ExcerptWriter(MakeGeneration(EightEach(3, false), Numbered)).NoticeFor(1).excerpt();
  REQUIRE(ReadExcerpt(excerpt));
  SECTION("with half a sweep") { excerpt.add_layout(1); }
  SECTION("with a host that has no rank") { excerpt.set_layout(0, 1); }
  SECTION("with too many ranks") { excerpt.set_layout(3, UINT32_MAX); }
  SECTION("with too many names") { excerpt.mutable_names(0)->set_count(4); }
  SECTION("with a contact that is no host") { excerpt.mutable_contacts(0)->set_host(3); }
  SECTION("with more workers than ranks") { excerpt.mutable_contacts(1)->add_workers(1); }
  CHECK_FALSE(ReadExcerpt(excerpt));
}

}  // namespace
}  // namespace hvd::rendezvous
