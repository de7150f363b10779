// Runs the real membership, negotiators, encodings and algorithms of a large job in one thread.
//
//     simulate HOSTS RANKS_PER_HOST LATENCY_MICROSECONDS
//
// Each simulated agent has a clock, which advances by the time that its code really takes. The
// shortest time of all rounds counts, so that one interrupt among thousands of agents does not
// decide the result. A message arrives the given latency after it was sent. Prints one JSON line.
#include <malloc.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <set>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "backends/algorithms/backend.h"
#include "daemon/negotiation/negotiator.h"
#include "daemon/negotiation/request_cache.h"
#include "platform/timer.h"
#include "proto/rendezvous.pb.h"
#include "rendezvous/excerpt.h"
#include "rendezvous/membership.h"

namespace hvd {
namespace {

using Results = std::map<std::string, int64_t>;

void Require(bool condition, const char* what) {
  if (condition) return;
  std::fprintf(stderr, "simulate: expected %s\n", what);
  std::exit(1);
}

int64_t NanosOf(const auto& work) {
  const int64_t start = SteadyNanos();
  work();
  return SteadyNanos() - start;
}

int64_t HeapBytes() { return static_cast<int64_t>(mallinfo2().uordblks + mallinfo2().hblkhd); }

void KeepMost(int64_t& most, int64_t value) { most = std::max(most, value); }

std::shared_ptr<const Generation> Form(int hosts, int ranks, bool elastic, Results& results) {
  rendezvous::Membership membership({.elastic = elastic}, "nonce");
  rendezvous::Actions actions;
  results[elastic ? "elastic_rendezvous_ns" : "rendezvous_ns"] = NanosOf([&] {
    std::vector<int64_t> workers;
    for (int worker = 0; worker < hosts * ranks; ++worker) workers.push_back(worker);
    membership.Add(workers);
    for (int host = 0; host < hosts; ++host) {
      const std::string address = absl::StrCat("10.0.", host / 256, ".", host % 256);
      membership.Connect(host, {absl::StrCat("node", host), address, 40000}, {});
      for (int rank = host * ranks; rank < (host + 1) * ranks; ++rank) {
        membership.Handle(host, rendezvous::Arrive{rank, hosts * ranks}, {}, actions);
      }
    }
  });
  Require(std::ssize(actions.letters) == hosts, "one notice for each agent");
  const auto generation = std::get<rendezvous::Formed>(actions.letters.front().notice).generation;
  const rendezvous::ExcerptWriter excerpts(generation);
  for (int host = 0; host < hosts; ++host) {
    KeepMost(results["roster_bytes"],
             static_cast<int64_t>(excerpts.NoticeFor(host).ByteSizeLong()));
  }
  const wire::Notice first = excerpts.NoticeFor(0);
  results["roster_reading_ns"] =
      NanosOf([&] { Require(rendezvous::ReadExcerpt(first.excerpt()).has_value(), "a roster"); });
  return generation;
}

class Job {
 public:
  Job(const Generation& generation, int64_t latency, Results& results) : latency_(latency) {
    int64_t heap = HeapBytes();
    const int64_t tree_nanos = NanosOf([&] { tree_ = std::make_shared<HostTree>(generation); });
    results["roster_memory_bytes"] = HeapBytes() - heap;
    agents_.reserve(tree_->host_count());
    for (int host = 0; host < tree_->host_count(); ++host) {
      heap = HeapBytes();
      const int64_t nanos =
          NanosOf([&] { agents_.push_back(std::make_unique<Agent>(tree_, host)); });
      KeepMost(results["negotiator_memory_bytes"], HeapBytes() - heap);
      if (host == 0) results["agent_start_ns"] = tree_nanos + nanos;
      KeepMost(results["tree_links"], std::ssize(agents_.back()->negotiator.Neighbours()));
    }
  }

  // All ranks submit at time 0. Returns when the last agent has the schedule.
  int64_t Negotiate(const RequestPtr& request) {
    for (int host = 0; host < tree_->host_count(); ++host) {
      Agent& agent = *agents_[host];
      agent.clock = agent.messages = agent.bytes = agent.scheduled = agent.turns = 0;
      Turn(host, [&] {
        const int ranks = tree_->ranks_of(host).size();
        for (int rank = 0; rank < ranks; ++rank) agent.negotiator.Submit(rank, {request, {}});
      });
    }
    while (!in_flight_.empty()) {
      const auto packet = in_flight_.extract(in_flight_.begin());
      Receive(packet.key(), packet.mapped());
    }
    for (const auto& agent : agents_) Require(agent->scheduled == 1, "one batch on each host");
    return Most(&Agent::clock);
  }

  int64_t most_messages() const { return Most(&Agent::messages); }
  int64_t most_bytes() const { return Most(&Agent::bytes); }

 private:
  struct Link {
    SentRequests sent{8192};
    ReceivedRequests received;
  };
  struct Agent {
    Agent(std::shared_ptr<const HostTree> tree, int host) : negotiator(std::move(tree), host, {}) {}

    Negotiator negotiator;
    std::map<int, Link> links;
    int64_t clock = 0, scheduled = 0, turns = 0;
    std::map<int64_t, int64_t> least_nanos;  // By turn.
    int64_t messages = 0, bytes = 0;         // Sent and received.
  };
  struct Packet {
    int from, to;
    std::string bytes;
  };

  int64_t Most(int64_t Agent::*field) const {
    int64_t most = 0;
    for (const auto& agent : agents_) KeepMost(most, *agent.*field);
    return most;
  }

  static void Count(Agent& agent, const Packet& packet) {
    ++agent.messages;
    agent.bytes += std::ssize(packet.bytes) + static_cast<int64_t>(sizeof(uint32_t));
  }

  void Receive(int64_t time, const Packet& packet) {
    Agent& agent = *agents_[packet.to];
    KeepMost(agent.clock, time);
    Count(agent, packet);
    Turn(packet.to, [&] {
      Message message;
      Require(wire::Decode(packet.bytes, message, agent.links[packet.from].received), "a message");
      agent.negotiator.Receive(packet.from, std::move(message));
    });
  }

  void Turn(int host, const auto& event) {
    Agent& agent = *agents_[host];
    std::vector<Packet> packets;
    const int64_t nanos = NanosOf([&] {
      event();
      const Negotiator::Actions actions = agent.negotiator.TakeActions();
      Require(!actions.failure, "no failure");
      agent.scheduled += std::ssize(actions.deliveries);
      for (const auto& [to, message] : actions.messages) {
        packets.push_back({host, to, wire::Encode(message, agent.links[to].sent)});
      }
    });
    int64_t& least = agent.least_nanos.try_emplace(agent.turns++, nanos).first->second;
    least = std::min(least, nanos);
    agent.clock += least;
    for (Packet& packet : packets) {
      Count(agent, packet);
      in_flight_.emplace(agent.clock + latency_, std::move(packet));
    }
  }

  const int64_t latency_;
  std::shared_ptr<const HostTree> tree_;
  std::vector<std::unique_ptr<Agent>> agents_;
  std::multimap<int64_t, Packet> in_flight_;  // By the time of arrival.
};

// A site's peers and message sizes do not depend on what it receives, so each site can run alone.
struct CountingTransport final : Transport {
  absl::Status Connect(std::span<const int> sites) override {
    peers.insert(sites.begin(), sites.end());
    return absl::OkStatus();
  }
  absl::Status Send(int site, std::span<const std::byte> data) override {
    Require(peers.contains(site), "a connected peer");
    ++messages;
    bytes += std::ssize(data);
    return absl::OkStatus();
  }
  absl::Status Receive(int /*site*/, std::span<std::byte> /*data*/) override { return {}; }
  absl::Status AwaitReceive() override { return {}; }
  absl::Status AwaitSends() override { return {}; }
  void Abort() override {}

  std::set<int> peers;
  int64_t messages = 0, bytes = 0;
};

void CountAllreduces(int hosts, int ranks, Results& results) {
  constexpr int64_t kSmall = 1 << 10, kChunk = 2 << 20;
  std::vector<float> data(kChunk / sizeof(float));
  Group group{.weights = std::vector(hosts, ranks)};
  for (int site = 0; site < hosts; ++site) group.sites.push_back(site);
  for (; group.position < hosts; ++group.position) {
    auto owned = std::make_unique<CountingTransport>();
    CountingTransport& counts = *owned;
    const auto backend = MakeBackend(std::move(owned), {});
    const auto all = *backend->Open(group);
    KeepMost(results["gloo_peers"], std::ssize(counts.peers));
    Require(all->Allreduce(data.data(), kSmall / 4, DType::kFloat32, ReduceOp::kSum).ok(), "a sum");
    KeepMost(results["small_messages"], std::exchange(counts.messages, 0));
    counts.bytes = 0;
    Payload without_arithmetic(data.data(), 4);
    Require(all->AllreducePayload(without_arithmetic, kChunk / 4).ok(), "a sum");
    KeepMost(results["chunk_messages"], counts.messages);
    KeepMost(results["chunk_bytes"], counts.bytes);
  }
}

Results Simulate(int hosts, int ranks, int64_t latency) {
  Results results;
  Form(hosts, ranks, /*elastic=*/true, results);
  Job job(*Form(hosts, ranks, /*elastic=*/false, results), latency, results);
  const auto request = std::make_shared<Request>(Request{
      .name = "allreduce.layer4.2.conv3.weight",
      .recurs = true,
      .signature = {.kind = Kind::kAllreduce, .tensors = {{DType::kFloat32, {2048, 512}}}}});
  for (int round = 0; round < 20; ++round) results["negotiation_ns"] = job.Negotiate(request);
  results["negotiation_messages"] = job.most_messages();
  results["negotiation_bytes"] = job.most_bytes();
  CountAllreduces(hosts, ranks, results);
  return results;
}

}  // namespace
}  // namespace hvd

int main(int argc, char** argv) {
  int hosts = 0, ranks = 0, latency = 0;
  hvd::Require(argc == 4 && absl::SimpleAtoi(argv[1], &hosts) &&
                   absl::SimpleAtoi(argv[2], &ranks) && absl::SimpleAtoi(argv[3], &latency) &&
                   hosts > 0 && ranks > 0,
               "HOSTS RANKS_PER_HOST LATENCY_MICROSECONDS");
  const hvd::Results results = hvd::Simulate(hosts, ranks, int64_t{latency} * 1000);
  std::printf("{\"%s}\n", absl::StrJoin(results, ", \"", absl::PairFormatter("\": ")).c_str());
}
