// The relays of many hosts, on links that keep their order but are otherwise slow at random.
#include "daemon/post/post_relay.h"

#include <catch2/catch.hpp>
#include <deque>
#include <map>
#include <random>

#include "window/post/post_segment.h"

namespace hvd {
namespace {

constexpr int kHosts = 100, kRanksPerHost = 2;

Generation ManyHosts() {
  Generation generation;
  for (int host = 0; host < kHosts; ++host) {
    generation.hosts.push_back({.name = std::to_string(host), .ranks = {2 * host, 2 * host + 1}});
  }
  return generation;
}

Mail MailTo(int rank, const Envelope& envelope) { return {0, rank, wire::Encode(envelope)}; }

struct Network {
  Network() {
    for (int host = 0; host < kHosts; ++host) {
      relays.emplace_back(PostRelay::Context{
          .tree = tree,
          .host = host,
          .send =
              [this, host](int to, Mail mail) {
                links[{host, to}].push_back(std::move(mail));
              },
          .deliver = [this, host](int local_rank, Mail mail,
                                  bool) { mailboxes[2 * host + local_rank].push_back(mail); },
          .ship = [this, host](const Shipment& shipment, int,
                               int other) { shipments[host].emplace_back(other, shipment); }});
    }
  }

  // Passes on at most so many messages.
  void Run(int messages) {
    for (; messages > 0 && !links.empty(); --messages) {
      const auto link = std::next(links.begin(), static_cast<int>(random() % links.size()));
      const auto [from, to] = link->first;
      REQUIRE((tree.ParentOf(from) == to || tree.ParentOf(to) == from));
      Mail mail = std::move(link->second.front());
      link->second.pop_front();
      if (link->second.empty()) links.erase(link);
      const absl::Status status = relays[to].FromNeighbour(from, std::move(mail));
      REQUIRE(status.ok());
    }
  }

  const HostTree tree{ManyHosts()};
  std::mt19937 random{1};
  std::deque<PostRelay> relays;
  std::map<std::pair<int, int>, std::deque<Mail>> links;
  std::map<int, std::vector<Mail>> mailboxes;
  std::map<int, std::vector<std::pair<int, Shipment>>> shipments;
};

TEST_CASE("mail arrives in order, and all hosts get their shipments in one order") {
  Network network;
  constexpr std::array kRanks = {0, 3, 4, 5, 30, 77, 199};
  std::map<std::pair<int, int>, std::vector<int64_t>> offered, arrived;
  size_t wanted = 0;
  for (int64_t id = 0; id < 2000; ++id) {
    const int from = kRanks[network.random() % kRanks.size()];
    const int to = kRanks[network.random() % kRanks.size()];
    if (from / kRanksPerHost == to / kRanksPerHost) continue;
    const bool ships = id % 2 == 0;
    const Envelope envelope = ships ? Envelope(ShipmentWanted{id, 1 + id * 1000}) : Offer{id};
    REQUIRE(network.relays[from / kRanksPerHost].FromRank(from, MailTo(to, envelope)).ok());
    if (!ships) offered[{from, to}].push_back(id);
    wanted += ships;
    network.Run(static_cast<int>(network.random() % 5));
  }
  network.Run(1 << 30);

  size_t ends = 0;
  for (const auto& [rank, mailbox] : network.mailboxes) {
    for (const Mail& mail : mailbox) {
      Envelope envelope;
      REQUIRE(wire::Decode(mail.envelope, envelope));
      if (auto* offer = std::get_if<Offer>(&envelope))
        arrived[{mail.from, rank}].push_back(offer->id);
      ends += std::holds_alternative<Shipment>(envelope);
    }
  }
  CHECK(arrived == offered);
  CHECK(ends == 2 * wanted);

  // Plays the docks: a shipment can go once it is the next at both of its hosts.
  std::map<std::pair<int, int>, std::deque<std::pair<int, Shipment>>> docks;
  for (const auto& [host, shipments] : network.shipments) {
    std::map<std::pair<int, bool>, uint64_t> steps;
    for (const auto& [other, shipment] : shipments) {
      uint64_t& next_step = steps[{shipment.dock, shipment.outbound}];
      REQUIRE(shipment.first_step == next_step);
      next_step += DivideUp(shipment.wanted.bytes, DockRing::kSlotBytes);
      docks[{host, shipment.dock}].emplace_back(other, shipment);
    }
  }
  for (size_t before = 0; before != wanted;) {
    before = wanted;
    for (auto& [place, ours] : docks) {
      if (ours.empty()) continue;
      auto& theirs = docks.at({ours.front().first, place.second});
      if (theirs.front().second.wanted.id != ours.front().second.wanted.id) continue;
      REQUIRE(theirs.front().second.outbound != ours.front().second.outbound);
      theirs.pop_front();
      ours.pop_front();
      --wanted;
    }
  }
  CHECK(wanted == 0);
}

TEST_CASE("the two directions between hosts, and the hops of a pipeline, take different docks") {
  for (int host = 0; host < 20; ++host) {
    for (int hop = 1; hop < 20; ++hop) {
      const int dock = PostRelay::DockFor(host, host + hop);
      REQUIRE(dock != PostRelay::DockFor(host + hop, host));
      REQUIRE(dock != PostRelay::DockFor(host + hop, host + 2 * hop));
    }
  }
}

TEST_CASE("a relay refuses what no rank and no neighbour may send") {
  Network network;
  PostRelay& relay = network.relays[1];  // Of ranks 2 and 3. Its parent is 0, and 2 is a child.
  const Envelope shipment = Shipment{{.bytes = 1}};
  const std::vector<Mail> from_rank = {
      MailTo(-1, Offer{}),
      MailTo(200, Offer{}),
      MailTo(3, Offer{}),
      MailTo(0, Piece{}),
      MailTo(0, shipment),
      MailTo(4, shipment),
      MailTo(0, ShipmentWanted{}),
      MailTo(0, Offer{.contents = {.elements = 2}, .enclosure = "abc"}),
      MailTo(0, Offer{.contents = {.elements = 9000}, .enclosure = std::string(9000, 'a')}),
      MailTo(0, Offer{.contents = {.dtype = DType{99}}}),
      {0, 0, "\xff"}};
  for (const Mail& mail : from_rank) CHECK_FALSE(relay.FromRank(2, mail).ok());

  const auto passes = [&](int neighbour, int from, int to, const Envelope& envelope) {
    return relay.FromNeighbour(neighbour, {from, to, wire::Encode(envelope)}).ok();
  };
  CHECK_FALSE(passes(2, 0, 2, Offer{}));    // Rank 0 is not below that child.
  CHECK_FALSE(passes(0, 0, 199, Offer{}));  // It would go back to the parent.
  CHECK_FALSE(passes(2, 4, 2, shipment));
  CHECK_FALSE(passes(0, 0, 2, ShipmentWanted{.bytes = 1}));
  CHECK((network.links.empty() && network.mailboxes.empty() && network.shipments.empty()));
  CHECK(passes(0, 0, 2, Offer{}));
}

}  // namespace
}  // namespace hvd
