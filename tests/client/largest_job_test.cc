// The stated limits, at sizes for which no machine has the processes.
#include <sys/socket.h>

#include <catch2/catch.hpp>
#include <future>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "client/api/describe.h"
#include "client/runtime/session.h"
#include "daemon/negotiation/rules.h"
#include "daemon/negotiation/stall_watch.h"
#include "daemon/ranks/rank_port.h"
#include "platform/local_socket.h"
#include "window/host_table.h"

namespace hvd {
namespace {

using Catch::Contains;

std::vector<int> Count(int size) {
  std::vector<int> numbers(size);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

SharedFd Share(Fd fd) { return std::make_shared<const Fd>(std::move(fd)); }

// The last rank of a job with kMaxRanks hosts. The test plays its agent.
struct LastRank {
  LastRank() {
    const Hello hello{.job = absl::StrCat("largest.", getpid()), .host = "last", .size = kMaxRanks};
    const Fd listener = ListenLocal(AgentSocketName(hello.job, hello.host)).value();
    auto opened = std::async([&] { return Session::Open(hello, [] { return false; }); });
    socket = Fd(accept(listener.get(), nullptr, nullptr));
    REQUIRE(ReceivePacket(socket).ok());

    const std::vector<int> hosts = Count(kMaxRanks);
    const Welcome welcome{.rank = kMaxRanks - 1,
                          .size = kMaxRanks,
                          .geometry = {128 << 10, 4, 2 << 20, 104 << 20},
                          .silence_ms = 1 << 30};
    const SetSegment set(Placement::OnHosts(hosts, hosts, kMaxRanks - 1), welcome.geometry, hosts);
    RankPort port(segment, 0, socket);
    port.SendPacket(wire::Encode(welcome),
                    {Share(segment.memory().TakeFd()), Share(Fd(dup(segment.agent_signal()))),
                     Share(ShareHostTable(hosts).value())});
    port.SendPacket("+", {Share(SharedMemory::Create(set.bytes()).value()->TakeFd())});
    const auto post = SharedMemory::Create(PostSegment::Bytes(1, kMaxRanks)).value();
    port.SendPacket("+", {Share(post->TakeFd())});
    REQUIRE(port.Flush().ok());
    session = opened.get().value();
  }
  ~LastRank() {
    segment.host().ending = Ending::kShutDown;
    session->Shutdown();
  }

  std::string Submit(hvd_kind kind, int tensors) {
    const std::vector<hvd_tensor> inputs(tensors, {&byte, &one, nullptr, 1, HVD_UINT8, HVD_CPU});
    const auto op = std::make_shared<Op>();
    REQUIRE(
        Describe({.kind = kind, .tensor_count = tensors, .inputs = inputs.data()}, kMaxRanks, *op)
            .ok());
    return session->Submit(op, false, nullptr).ToString();
  }

  const HostSegment segment{SharedMemory::Create(HostSegment::Bytes(1)).value(), MakeSignal()};
  Fd socket;
  std::shared_ptr<Session> session;
  char byte = 0;
  const int64_t one = 1;
};

TEST_CASE("a rank joins the largest job, and is refused only what exceeds a limit") {
  LastRank rank;
  const hvd_topology& topology = rank.session->link().topology();
  CHECK(topology.rank == kMaxRanks - 1);
  CHECK(topology.size == kMaxRanks);
  CHECK(topology.host_count == kMaxRanks);
  CHECK(topology.cross_rank == kMaxRanks - 1);
  CHECK(rank.Submit(HVD_ALLGATHER, kMaxAllgatherParts / kMaxRanks) == "OK");
  CHECK_THAT(rank.Submit(HVD_ALLGATHER, kMaxAllgatherParts / kMaxRanks + 1),
             Contains("the limit is 8388608"));
  CHECK_THAT(rank.Submit(HVD_GATHER, kMaxAllgatherParts / kMaxRanks + 1),
             Contains("the limit is 8388608"));
}

TEST_CASE("only uneven splits limit the members of an alltoall") {
  const int members = GENERATE(kMaxAlltoallRanks, kMaxAlltoallRanks + 1, kMaxRanks);
  Op op;
  op.request.signature.kind = Kind::kAlltoall;
  op.rows_to_share = members;
  const Placement placement = Placement::OnHosts(Count(members), std::vector<int>(members), 0);
  CHECK(FitToSet(placement, op).ok());
  op.rows_to_share.reset();
  ++op.rows.back();
  CHECK(FitToSet(placement, op).ok() == (members == kMaxAlltoallRanks));
}

// The set that takes the most bytes: no two of its ranks are neighbours.
RankSet EveryOtherRank(int first) {
  std::vector<int> ranks;
  for (int rank = first; rank < kMaxRanks; rank += 2) ranks.push_back(rank);
  return RankSet::Of(ranks);
}

RequestPtr LongestRequest(Kind kind, int tensors, int variant = 0) {
  TensorSpec tensor{DType::kComplex128, Dims(kMaxDims, 1)};
  std::fill_n(tensor.shape.end() - 6, 6, 64);  // The least extent that takes two bytes.
  Request request{.name = std::string(kMaxNameBytes + 64, 'n'),
                  .signature = {.kind = kind, .root = variant}};
  request.signature.tensors.assign(tensors, tensor);
  return std::make_shared<Request>(std::move(request));
}

size_t FrameBytes(const Message& message) { return wire::Encode(message).size(); }

TEST_CASE("the largest entries of the schedule fit into a frame") {
  const Item gather{LongestRequest(Kind::kAllgather, kMaxGroupTensors),
                    std::vector<int64_t>(kMaxAllgatherParts, kMaxTensorElements)};
  CHECK(FrameBytes(Entry(Batch{{gather}})) <= kMaxFrameBytes);
  const Item exchange{
      LongestRequest(Kind::kAlltoall, 1),
      std::vector<int64_t>(kMaxAlltoallRanks * kMaxAlltoallRanks, kMaxTensorElements)};
  CHECK(FrameBytes(Entry(Batch{{exchange}})) <= kMaxFrameBytes);
  const std::vector<Item> fused(kMaxGroupTensors, {LongestRequest(Kind::kAllreduce, 1), {}});
  CHECK(FrameBytes(Entry(Batch{fused})) <= kMaxFrameBytes);
  CHECK(FrameBytes(Entry(SetAdded{kMaxProcessSets, Count(kMaxRanks)})) <= kMaxFrameBytes);
  const std::vector<std::string> uuids(kMaxRanks, std::string(32, 'f'));
  CHECK(FrameBytes(Entry(DevicesChosen{kGlobalSet, uuids})) <= kMaxFrameBytes);
}

TEST_CASE("the requests of ranks that all disagree fit into a frame") {
  constexpr int kRanks = 32;
  const bool adds_set = GENERATE(false, true);
  std::vector<RankSet> sources;
  for (int rank = 0; rank < kRanks; ++rank) sources.push_back(RankSet::Of(rank));
  Merger merger(sources);
  merger.AddSet(kGlobalSet, RankSet::Range(0, kRanks));
  std::vector<Ready> complete;
  for (int rank = 0; rank < kRanks; ++rank) {
    Request request = adds_set ? *LongestRequest(Kind::kAddProcessSet, 0, rank)
                               : *LongestRequest(Kind::kBroadcast, kMaxGroupTensors, rank);
    if (adds_set) request.signature.values = Count(kMaxRanks);
    const Ready ready{{{std::make_shared<Request>(std::move(request)), sources[rank], {}}}};
    REQUIRE(merger.Add(rank, ready, 0, complete).ok());
  }
  REQUIRE(complete.size() == 1);
  Ready& ready = complete.front();
  CHECK_THAT(CheckClaims(ready, RankSet::Range(0, kRanks)).ToString(),
             Contains("mismatched: rank 0 sent"));
  // With the most that ranks and rows can add.
  ready.claims[0].ranks = EveryOtherRank(0);
  ready.claims[1].ranks = EveryOtherRank(1);
  if (!adds_set) ready.claims[0].rows.assign(kMaxAllgatherParts, kMaxTensorElements);
  CHECK(FrameBytes(ready) <= kMaxFrameBytes);
}

TEST_CASE("a heartbeat about many stalls of scattered ranks fits into a frame") {
  Pulse found{.blocked = EveryOtherRank(0), .joined = EveryOtherRank(1)};
  for (char letter = 'a'; letter <= 'z'; ++letter) {
    found.stalls.push_back({kGlobalSet, std::string(kMaxNameBytes, letter), found.blocked});
  }
  found.waits = {{kGlobalSet, "a", "", found.blocked}, {kGlobalSet, "b", "", found.joined}};
  Pulse sent;
  MergePulse(sent, found);
  CHECK(FrameBytes(sent) <= kMaxFrameBytes);
  REQUIRE(!sent.stalls.empty());
  CHECK((sent.stalls.front().ranks == found.blocked));
}

}  // namespace
}  // namespace hvd
