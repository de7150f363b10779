#include <catch2/catch.hpp>
#include <random>
#include <set>

#include "daemon/negotiation/negotiator.h"
#include "daemon/negotiation/request_cache.h"
#include "daemon/negotiation/symptoms.h"
#include "proto/splits.h"
#include "tests/daemon/negotiation/simulation.h"

namespace hvd {
namespace {

using Catch::Contains;

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
constexpr int kSeeds = 100, kFuzzRounds = 1500;
#else
constexpr int kSeeds = 10'000, kFuzzRounds = 20'000;
#endif

Item Make(const std::string& name, Kind kind = Kind::kAllreduce, int64_t length = 4) {
  Signature signature{.kind = kind};
  if (TraitsOf(kind).has_tensors) signature.tensors = {{DType::kFloat32, {length}}};
  return {std::make_shared<Request>(Request{kGlobalSet, name, true, signature}), {}};
}

// Hosts of two ranks each, whose messages arrive when Settle() says so.
struct Job {
  explicit Job(int hosts, NegotiationOptions options = {}) : deliveries(hosts) {
    Generation generation;
    for (int host = 0; host < hosts; ++host) {
      generation.hosts.push_back(
          {.name = "h" + std::to_string(host), .ranks = {2 * host, 2 * host + 1}});
    }
    const auto tree = std::make_shared<HostTree>(generation);
    for (int host = 0; host < hosts; ++host)
      agents.push_back(std::make_unique<Negotiator>(tree, host, options));
  }

  void Submit(int rank, const Item& item) { agents[rank / 2]->Submit(rank % 2, item); }
  void WaitFor(int rank, const Item& item, const std::string& location = "") {
    Submit(rank, item);
    agents[rank / 2]->Block(rank % 2, {kGlobalSet, item.request->name, location});
  }
  void Settle() {
    for (bool more = true; std::exchange(more, false);) {
      for (int host = 0; host < agents.size(); ++host) {
        Negotiator::Actions actions = agents[host]->TakeActions();
        for (auto& delivery : actions.deliveries) {
          const auto* overdue = std::get_if<Overdue>(&delivery.entry);
          if (!overdue) {
            deliveries[host].push_back(std::move(delivery));
            continue;
          }
          for (const int local : delivery.concerned)
            told_missing[2 * host + local] = overdue->missing;
        }
        for (const std::string& warning : actions.warnings) warnings += warning + "\n";
        if (actions.failure) failures.push_back(Describe(*actions.failure));
        for (auto& [to, message] : actions.messages) {
          more = true;
          if (!tamper || tamper(host, to, message)) agents[to]->Receive(host, std::move(message));
        }
      }
    }
  }
  void Tick(int times) {
    for (; times > 0; --times) {
      for (const auto& agent : agents) agent->Tick();
      Settle();
    }
  }
  std::vector<size_t> BatchSizes(int host) const {
    std::vector<size_t> sizes;
    for (const auto& it : deliveries[host]) sizes.push_back(std::get<Batch>(it.entry).items.size());
    return sizes;
  }

  std::vector<std::unique_ptr<Negotiator>> agents;
  std::function<bool(int from, int to, Message&)> tamper;  // False drops the message.
  std::vector<std::vector<Negotiator::Delivery>> deliveries;
  std::map<int, std::string> told_missing;  // By the rank that was told.
  std::string warnings;
  std::vector<std::string> failures;
};

TEST_CASE("rank sets agree with std::set") {
  std::mt19937 random(1);
  bool agree = true;
  for (int round = 0; round < 500; ++round) {
    std::vector<int> a, b, both, only_a, either;
    for (int rank = 0; rank < 20; ++rank) {
      const bool in_a = random() % 3 != 0, in_b = random() % 2 != 0;
      if (in_a) a.push_back(rank);
      if (in_b) b.push_back(rank);
      if (in_a && in_b) both.push_back(rank);
      if (in_a && !in_b) only_a.push_back(rank);
      if (in_a || in_b) either.push_back(rank);
    }
    RankSet x = RankSet::Of(a);
    const RankSet y = RankSet::Of(b);
    agree &= (x & y).List() == both && (x - y).List() == only_a && y.Contains(x) == only_a.empty();
    agree &= (x |= y) == RankSet::Of(either) && x.IsValid() && x.size() == either.size();
  }
  CHECK(agree);
}

TEST_CASE("even splits travel as one count for each rank, and uneven ones in full") {
  const auto [ranks, uneven] =
      GENERATE(table<int, bool>({{kMaxAlltoallRanks + 2, false}, {80, false}, {600, true}}));
  const auto rows = [uneven = uneven](int from, int to) {
    return from % 5 + (uneven && from % 50 == 37 ? to : 0);
  };
  Job job(ranks / 2);
  size_t largest_message = 0;
  job.tamper = [&, uneven = uneven](int, int, const Message& message) {
    if (!uneven) largest_message = std::max(largest_message, wire::Encode(message).size());
    return true;
  };
  for (int rank = ranks - 1; rank >= 0; --rank) {
    Item item = Make("alltoall.x", Kind::kAlltoall, 1);
    item.rows.resize(ranks);
    for (int to = 0; to < ranks; ++to) item.rows[to] = rows(rank, to);
    job.Submit(rank, item);
  }
  // The root and its first child are enough: every host would hold all the uneven splits.
  if (uneven) job.tamper = [](int from, int to, const Message&) { return to < from || to == 1; };
  job.Settle();
  REQUIRE(job.failures.empty());
  CHECK(largest_message <= ranks + 100);
  const Item& item =
      std::get<Batch>(job.deliveries[uneven ? 1 : ranks / 2 - 1].at(0).entry).items[0];
  REQUIRE(item.rows.size() == ranks * (uneven ? ranks : 1));
  const Splits splits(item.rows, ranks);
  bool right = true;
  for (int from = 0; from < ranks; ++from) {
    for (int to = 0; to < ranks; to += 7) right &= splits.Rows(from, to) == rows(from, to);
  }
  CHECK(right);
}

TEST_CASE("what is ready together is fused, up to the threshold") {
  const auto [threshold, sizes] = GENERATE(table<int64_t, std::vector<size_t>>(
      {{0, {1, 1, 1, 1, 1, 1}}, {32, {2, 1, 2, 1}}, {1 << 20, {5, 1}}}));
  Job job(2, {.fusion_bytes = threshold});
  for (int rank = 0; rank < 4; ++rank) {
    for (const std::string name : {"a", "b", "root", "c", "d", "e"}) {
      job.Submit(rank, Make(name, name == "root" ? Kind::kBroadcast : Kind::kAllreduce));
    }
  }
  job.Settle();
  CHECK(job.BatchSizes(0) == sizes);
  CHECK(job.BatchSizes(1) == sizes);
}

TEST_CASE("a mismatch says what each rank sent") {
  Job job(11);
  for (int rank = 0; rank < 22; ++rank)
    job.Submit(rank, Make("w", Kind::kAllreduce, rank == 5 ? 3 : 4));
  job.Settle();
  for (const auto& deliveries : job.deliveries) {
    REQUIRE(deliveries.size() == 1);
    CHECK(deliveries[0].concerned == std::vector{0, 1});
    CHECK(std::get<Refusal>(deliveries[0].entry).outcome.message ==
          "w: the ranks' calls are mismatched: ranks 0-4, 6-21 sent allreduce (Sum) of float32[4]; "
          "rank 5 sent allreduce (Sum) of float32[3]");
  }
}

TEST_CASE("a stall names the missing ranks, and ends the job only if asked to") {
  const int64_t failure = GENERATE(0, 20);
  Job job(11, {.stall = {.warning = 8, .failure = failure}});
  for (int rank = 0; rank < 22; ++rank) {
    if (rank != 7 && rank != 20) job.Submit(rank, Make("loss"));
  }
  job.Submit(20, Make(kJoinName, Kind::kJoin));
  job.Tick(7);
  CHECK(job.warnings.empty());
  job.Tick(2);
  CHECK_THAT(job.warnings, Catch::EndsWith("Missing ranks:\n7: [loss]\n"));
  CHECK(job.failures.empty());
  job.Tick(100);
  REQUIRE(job.failures.size() == (failure > 0 ? 11 : 0));
  for (const std::string& cause : job.failures) {
    CHECK(cause == "the job has stalled: loss has waited 5 s for rank 7 on host h3");
  }
}

TEST_CASE("a rank that exits after it was told of a shutdown is not the cause") {
  Job job(3, {});
  job.agents[1]->Leave(0);
  job.Tick(1);
  const Failure exit{
      .kind = Failure::Kind::kRankEnded, .suspects = {{"h2", 4}}, .wait_status = 256};
  job.agents[2]->Blame(exit);
  job.Tick(1);
  REQUIRE(job.failures.size() == 3);
  for (const std::string& cause : job.failures) {
    CHECK_THAT(cause, Catch::StartsWith("Horovod has been shut down, because rank 2 on host h1"));
  }
}

TEST_CASE("a symptom waits for a better cause, and only a break that has lasted is evidence") {
  Symptoms symptoms;
  const Failure first{Failure::Kind::kConnectionBroken, {{"a"}}};
  for (const char* peer : {"a", "b", "c"}) symptoms.NoteConnection({peer, true, true}, 0);
  symptoms.NoteConnection({"a", true, false}, 10);
  symptoms.Add(first, 10);
  symptoms.NoteConnection({"b", true, false}, 13);
  symptoms.Add({Failure::Kind::kConnectionBroken, {{"b"}}}, 13);
  CHECK_FALSE(symptoms.Due(13));
  CHECK(symptoms.Due(14) == first);
  using Connections = std::vector<Connection>;
  CHECK(symptoms.Evidence(14, "") ==
        Connections{{"a", true, false}, {"b", true, true}, {"c", true, true}});
  CHECK_FALSE(symptoms.Evidence(14, "b").at(1).works);
}

TEST_CASE("ranks that are all blocked get one warning within two seconds") {
  Job job(11);
  for (int rank = 0; rank < 22; ++rank) {
    job.WaitFor(rank, Make(rank == 21 ? "allreduce.b" : "allreduce.a"),
                rank == 21 ? "x.py:9" : "x.py:4");
  }
  job.Tick(7);
  const std::string first = job.warnings;
  CHECK_THAT(first, Contains("ranks 0-20 on 11 hosts wait for allreduce.a at x.py:4") &&
                        Contains("rank 21 on host h10 waits for allreduce.b at x.py:9"));
  job.Tick(40);
  CHECK(job.warnings == first);
  CHECK(job.told_missing.at(20) == "rank 21 on host h10");
  CHECK(job.told_missing.at(21) == "ranks 0-20 on 11 hosts");
}

TEST_CASE("a request that crosses a clash of kinds is refused once, and leaves nothing") {
  Job job(2);
  const Item sum = Make("allreduce.x"), copy = Make("broadcast.x", Kind::kBroadcast);
  for (int rank = 0; rank < 4; ++rank) job.WaitFor(rank, rank < 3 ? sum : copy);
  job.tamper = [&](int, int, Message& message) {
    const auto* entry = std::get_if<Entry>(&message);
    const auto* clash = entry ? std::get_if<Clash>(entry) : nullptr;
    if (clash && clash->refusal.name == "allreduce.x") job.Submit(3, sum);
    return true;
  };
  job.Tick(6);
  REQUIRE(job.deliveries[1].size() == 2);
  CHECK(job.deliveries[1][0].concerned == std::vector{0, 1});
  CHECK(job.deliveries[1][1].concerned == std::vector{1});
  job.deliveries = {{}, {}};
  for (int rank = 0; rank < 4; ++rank) job.Submit(rank, sum);
  job.Tick(20);
  CHECK(job.BatchSizes(1) == std::vector<size_t>{1});
  CHECK(job.failures.empty());
}

TEST_CASE("a known request crosses a link as one byte") {
  SentRequests sent(2);
  ReceivedRequests received;
  const auto cost = [&](const Item& item) {
    const std::string bytes = wire::Encode(item.request, sent);
    RequestPtr request;
    REQUIRE(wire::Decode(bytes, request, received));
    CHECK(wire::Encode(request) == wire::Encode(item.request));
    return bytes.size();
  };
  CHECK(cost(Make("a")) > 1);
  CHECK(cost(Make("a")) == 1);
  CHECK(cost(Make("a", Kind::kAllreduce, 5)) > 1);
  CHECK(cost(Make("b")) + cost(Make("c")) > 2);
  CHECK(cost(Make("a", Kind::kAllreduce, 5)) > 1);
  CHECK(cost(Make("c")) == 1);
}

// Changes a few bytes of a record. Returns false if the result is no record.
template <typename Record>
bool Garble(Record& record, std::mt19937& random) {
  std::string bytes = wire::Encode(record);
  for (unsigned edits = 1 + random() % 2; edits > 0; --edits) {
    const size_t at = random() % bytes.size();
    if (random() % 8 == 0) bytes.insert(at, random() % 9, '\xff');
    bytes[at] = static_cast<char>(random() % (random() % 4 == 0 ? 256 : 24));
  }
  record = {};
  return wire::Decode(bytes, record);
}

TEST_CASE("garbage from ranks and agents at worst fails the generation, with a cause") {
  int failed = 0, without_cause = 0;
  for (int round = 0; round < kFuzzRounds; ++round) {
    std::mt19937 random(round);
    Job job(2, {.stall = {.warning = 2, .failure = 6}});
    job.tamper = [&](int, int, Message& it) {
      return std::holds_alternative<Failure>(it) || random() % 12 != 0 || Garble(it, random);
    };
    Item gather = Make("g", Kind::kAllgather, 1), add = Make(kSetChangeName, Kind::kAddProcessSet);
    gather.rows = {3};
    std::const_pointer_cast<Request>(add.request)->signature.values = {1, 2};
    for (const Item& sound : {Make("a"), gather, add, Make(kJoinName, Kind::kJoin)}) {
      for (int rank = 0; rank < 4; ++rank) {
        if (Item item = sound; random() % 30 != 0 || Garble(item, random)) job.WaitFor(rank, item);
      }
      job.Tick(1);
    }
    job.agents[1]->Leave(0);
    job.Tick(4);
    failed += job.failures.empty() ? 0 : 1;
    without_cause += static_cast<int>(std::ranges::count(job.failures, ""));
  }
  CHECK(failed > kFuzzRounds / 20);
  CHECK(without_cause == 0);
}

TEST_CASE("simulated jobs keep their promises through delays, deaths and partitions") {
  SimulationResult total;
  for (int seed = 0; seed < kSeeds; ++seed) {
    const SimulationResult result = Simulate(seed);
    if (!result.violation.empty()) FAIL_CHECK("seed " << seed << ": " << result.violation);
    total.generations += result.generations;
    total.faults += result.faults;
    total.completed += result.completed;
    total.refused += result.refused;
    total.fused += result.fused;
    total.carried += result.carried;
  }
  // Checks that the seeds do cover faults and recoveries.
  CHECK(total.generations > kSeeds * 5 / 4);
  CHECK(total.faults > kSeeds / 2);
  CHECK(total.completed > 4 * kSeeds);
  CHECK(total.refused > kSeeds / 2);
  CHECK(total.fused > kSeeds / 20);
  CHECK(total.carried > kSeeds / 2);
}

}  // namespace
}  // namespace hvd
