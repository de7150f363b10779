// Every kind of transfer, in host memory and on every route, on random placements of ranks on hosts
// and GPUs: its results, and the bytes that it moves.
#include <catch2/catch.hpp>
#include <numeric>

#include "proto/splits.h"
#include "tests/window/world.h"

namespace hvd {
namespace {

using Bytes = World::Bytes;

constexpr std::byte kUnwritten{0x55};

// Just under a whole page, so that a window has next to no room that the steps do not ask for.
constexpr Geometry kGeometry{
    .slice_bytes = 3968, .depth = 2, .chunk_bytes = 11 << 10, .device_chunk_bytes = 56 << 10};
constexpr int kMemories = 1 + kGpuRouteNames.size();

World RandomWorld(int memory, std::mt19937& random) {
  const int hosts = 1 + random() % 3;
  const bool regular = random() % 2 == 0;
  std::vector<int> host_of_rank;
  DevicesChosen devices{.route = static_cast<GpuRoute>(std::max(memory - 1, 0))};
  for (int host = 0; host < hosts; ++host) {
    for (int seat = 0, seats = regular ? 3 : 1 + random() % 4; seat < seats; ++seat) {
      host_of_rank.push_back(host);
      devices.uuids.push_back(std::to_string(regular ? seat : random() % 3));
    }
  }
  if (!regular) std::ranges::shuffle(host_of_rank, random);
  return {host_of_rank, kGeometry, memory == 0 ? std::nullopt : std::optional(devices)};
}

// One batch, with what one process makes of all the ranks' data. Elements are bytes.
class Problem {
 public:
  Problem(World& world, Kind kind, std::mt19937& random)
      : world_(world),
        random_(random),
        size_(world.size()),
        common_{.kind = kind,
                .on_device = world.viewpoint(0).shape.on_device,
                .root = static_cast<int>(random() % size_)},
        inputs_(size_),
        expected_(size_),
        least_{.sent = std::vector<int64_t>(world.viewpoint(0).placement->sites.size())} {}

  // Adds an item of tensors of this shape, where the kind has the same shape on all ranks.
  void AddReduced(int tensors, int64_t rows, int64_t columns) {
    Signature signature = common_;
    for (int tensor = 0; tensor < tensors; ++tensor, rows = rows / 2 + 1) {
      signature.tensors.push_back({DType::kUint8, {rows, columns}});
      Bytes result(rows * columns);
      for (int rank = 0; rank < size_; ++rank) {
        const Bytes& input = inputs_[rank].emplace_back(Random(rows * columns));
        if (common_.kind == Kind::kBroadcast && rank != common_.root) continue;
        for (size_t at = 0; at < result.size(); ++at) {
          result[at] = std::byte(int(result[at]) + int(input[at]));
        }
      }
      for (int rank = 0; rank < size_; ++rank) {
        const Bytes& part = expected_[rank].emplace_back(
            common_.kind == Kind::kReducescatter                    ? Share(result, columns, rank)
            : common_.kind == Kind::kReduce && rank != common_.root ? Bytes()
                                                                    : result);
        for (int site = 0; site < least_.sent.size(); ++site) {
          if (site != SiteOf(rank)) least_.sent[site] += std::ssize(part);
        }
        least_.put += std::ssize(part) * (size_ - 1);
      }
    }
    batch_.items.push_back({std::make_shared<Request>(Request{.signature = signature}), {}});
  }

  // Adds an item of tensors with these lengths, cut at random into shares. Not for in-place use.
  void AddShares(const std::vector<int64_t>& lengths) {
    Signature signature = common_;
    int owner = 0, left = 0;
    int64_t undealt = std::accumulate(lengths.begin(), lengths.end(), int64_t{0});
    for (const int64_t length : lengths) {
      signature.tensors.push_back({DType::kUint8, {length}});
      for (int rank = 0; rank < size_; ++rank) {
        inputs_[rank].push_back(Random(length));
        expected_[rank].emplace_back(length, kUnwritten);
      }
      for (int64_t at = 0; at < length; ++at, --left, --undealt) {
        if (left == 0) {
          owner = random_() % size_;
          left = std::min<int64_t>(undealt, 1 + random_() % (1 + undealt / 2));
          signature.values.insert(signature.values.end(), {owner, left});
        }
        int sum = 0;
        for (int rank = 0; rank < size_; ++rank) {
          sum += int(inputs_[rank].back()[at]);
          if (!common_.Reduces()) expected_[rank].back()[at] = inputs_[owner].back()[at];
        }
        if (common_.Reduces()) expected_[owner].back()[at] = std::byte(sum);
      }
    }
    batch_.items.push_back({std::make_shared<Request>(Request{.signature = signature}), {}});
  }

  // Adds an item whose ranks have these row counts.
  void AddBlocks(std::vector<int64_t> rows, int64_t columns) {
    const Kind kind = common_.kind;
    for (std::vector<Bytes>& outputs : expected_) outputs.emplace_back();
    for (int from = 0; from < size_; ++from) {
      Bytes& input = inputs_[from].emplace_back();
      if (kind != Kind::kAlltoall) input = Random(rows[from] * columns);
      for (int to = 0; to < size_; ++to) {
        Bytes block;
        if (kind == Kind::kAlltoall) {
          block = Random(Splits(rows, size_).Rows(from, to) * columns);
          input.insert(input.end(), block.begin(), block.end());
        } else if (kind == Kind::kScatter) {
          if (from == common_.root) block = Share(input, columns, to);
        } else if (kind == Kind::kAllgather || to == common_.root) {
          block = input;
        }
        expected_[to].back().insert(expected_[to].back().end(), block.begin(), block.end());
        if (SiteOf(from) != SiteOf(to)) least_.sent[SiteOf(from)] += std::ssize(block);
        if (from != to) least_.put += std::ssize(block);
      }
    }
    Signature signature = common_;
    signature.tensors = {{DType::kUint8, {1, columns}}};
    batch_.items.push_back(
        {std::make_shared<Request>(Request{.signature = signature}), std::move(rows)});
  }

  // With `in_place`, each output is its input.
  World::Cost Solve(bool in_place = false) {
    std::vector<std::vector<Bytes>> outputs = in_place ? inputs_ : expected_;
    std::vector<std::vector<Operand>> operands(size_);
    for (int rank = 0; rank < size_; ++rank) {
      for (size_t index = 0; index < outputs[rank].size(); ++index) {
        Bytes& output = outputs[rank][index];
        if (!in_place) std::ranges::fill(output, kUnwritten);
        operands[rank].push_back(
            {{in_place ? output.data() : inputs_[rank][index].data()}, {output.data()}});
      }
    }
    const World::Cost cost = world_.Run(batch_, operands, random_);
    const bool right = outputs == expected_;
    CHECK(right);
    return cost;
  }

  // For the kinds in which no two ranks get the same bytes: what must pass between ranks and sites.
  const World::Cost& least() const { return least_; }

 private:
  int SiteOf(int rank) const { return world_.viewpoint(rank).placement->site; }
  Bytes Random(int64_t count) {
    Bytes bytes(count);
    for (std::byte& byte : bytes) byte = std::byte(random_());
    return bytes;
  }
  // Lower ranks get the spare rows.
  Bytes Share(const Bytes& whole, int64_t columns, int rank) const {
    const int64_t rows = std::ssize(whole) / columns;
    const auto start = [&](int64_t of) {
      return whole.begin() + (rows / size_ * of + std::min(of, rows % size_)) * columns;
    };
    return {start(rank), start(rank + 1)};
  }

  World& world_;
  std::mt19937& random_;
  const int size_;
  const Signature common_;
  Batch batch_;
  std::vector<std::vector<Bytes>> inputs_, expected_;  // By rank, then by tensor.
  World::Cost least_;
};

TEST_CASE("every collective gives its result on any placement, and moves no byte in vain") {
  const int seed = GENERATE(range(0, 60));
  std::mt19937 random(seed);
  World world = RandomWorld(seed % kMemories, random);
  const WindowShape& shape = world.viewpoint(0).shape;
  const int size = world.size();
  for (const Kind kind :
       {Kind::kAllreduce, Kind::kBroadcast, Kind::kAllgather, Kind::kAlltoall, Kind::kReducescatter,
        Kind::kGather, Kind::kScatter, Kind::kReduce, Kind::kReducescatter}) {
    const int64_t full_steps = 3 * shape.chunk_bytes;
    const int64_t length =
        std::array<int64_t, 3>{5, full_steps, 1 + int64_t(random() % full_steps)}[random() % 3];
    const int64_t columns = std::array<int64_t, 3>{1, 7, (length + 1) / 2}[random() % 3];
    INFO("seed " << seed << ": " << NameOf(kind) << " of " << length << " in rows of " << columns);
    Problem problem(world, kind, random);
    int tensors = 1;
    if (TraitsOf(kind).fuses) {
      problem.AddReduced(1, length / columns, columns);
      if (random() % 2 == 0) {
        problem.AddReduced(3, 11, 5);
        tensors += 3;
      }
    } else {
      std::vector<int64_t> rows(kind == Kind::kAlltoall ? size * size : size);
      const int64_t most = length / columns / (kind == Kind::kAlltoall ? size : 1) + 2;
      for (int64_t& count : rows) count = random() % most;
      problem.AddBlocks(rows, columns);
    }
    const World::Cost cost = problem.Solve(), &least = problem.least();
    if (kind == Kind::kAllreduce || kind == Kind::kBroadcast || kind == Kind::kAllgather) continue;

    // On GPUs, a block or a shard is padded to 16 bytes at its ends.
    const int64_t padding = shape.on_device ? 15 * size * std::max(size, 2 * tensors) : 0;
    for (size_t site = 0; site < least.sent.size(); ++site) {
      CHECK(cost.sent[site] >= least.sent[site]);
      CHECK(cost.sent[site] <= least.sent[site] + padding);
    }
    if (!TraitsOf(kind).reduces || (kind == Kind::kReducescatter && !shape.exchanged)) {
      CHECK(cost.put == least.put);
    }
  }
}

TEST_CASE("shares are reduced and gathered on any placement, wherever they are cut") {
  const int seed = GENERATE(range(0, 60));
  std::mt19937 random(seed);
  World world = RandomWorld(seed % kMemories, random);
  const int64_t full_steps = 3 * world.viewpoint(0).shape.chunk_bytes;
  for (const Kind kind : {Kind::kReduceShares, Kind::kGatherShares}) {
    for (const int64_t length : {int64_t{1}, full_steps, 1 + int64_t(random() % full_steps)}) {
      INFO("seed " << seed << ": " << NameOf(kind) << " of " << length);
      Problem problem(world, kind, random);
      problem.AddShares({length});
      if (random() % 2 == 0) problem.AddShares({33, 0, length / 2, 1});
      problem.Solve();
    }
  }
}

TEST_CASE("an alltoall of even splits works in place") {
  const int seed = GENERATE(range(0, 15));
  std::mt19937 random(seed);
  World world = RandomWorld(seed % kMemories, random);
  INFO("seed " << seed);
  const int64_t each = 3 * world.viewpoint(0).shape.chunk_bytes / world.size();
  Problem exchanged(world, Kind::kAlltoall, random);
  exchanged.AddBlocks(std::vector<int64_t>(world.size() * world.size(), 1), each + 1);
  exchanged.Solve(/*in_place=*/true);
}

TEST_CASE("a step may have less room than one element for each rank") {
  std::vector<int> host_of_rank(100);
  for (int rank = 0; rank < 100; ++rank) host_of_rank[rank] = rank % 7;
  World world(host_of_rank, {.chunk_bytes = 64});
  std::mt19937 random(1);
  Problem problem(world, Kind::kReducescatter, random);
  problem.AddReduced(2, 250, 1);
  const World::Cost cost = problem.Solve();
  CHECK(cost.sent == problem.least().sent);
  CHECK(cost.steps == DivideUp(250 + 126, 64));
}

TEST_CASE("an alltoall of 600 ranks takes as many steps as a host's own bytes need") {
  constexpr int kRanks = 600;
  std::vector<int> host_of_rank(kRanks);
  for (int rank = 0; rank < kRanks; ++rank) host_of_rank[rank] = rank / 2;
  World world(host_of_rank, {.chunk_bytes = 4096});
  std::mt19937 random(1);
  std::vector<int64_t> by_sender(kRanks);
  for (int rank = 0; rank < kRanks; ++rank) by_sender[rank] = 1 + 2 * (rank % 2);
  Problem problem(world, Kind::kAlltoall, random);
  problem.AddBlocks(by_sender, 1);
  const World::Cost cost = problem.Solve();
  CHECK(cost.sent == problem.least().sent);
  // A host's two ranks send four bytes to each rank, and receive as much.
  CHECK(cost.steps == DivideUp(2 * 4 * kRanks, 4096));
}

TEST_CASE("a rank cuts an even alltoall of 200,000 ranks without visiting every pair") {
  constexpr int kRanks = 200'000;
  std::vector<int> ranks(kRanks);
  std::iota(ranks.begin(), ranks.end(), 0);
  const Placement placement = Placement::OnHosts(ranks, ranks, 5);
  const Signature signature{.kind = Kind::kAlltoall, .tensors = {{DType::kFloat32, {1, 16}}}};
  const Item item{std::make_shared<Request>(Request{.signature = signature}),
                  std::vector<int64_t>(kRanks, 1)};
  const Operand operand;
  const Task task{&item, {&operand, 1}};
  const Transfers transfers = MakeTransfers(
      {&placement, WindowShape::OnHost(placement, {.chunk_bytes = 2 << 20}), 0}, {&task, 1});
  CHECK(transfers[0]->steps() == DivideUp(2 * 64 * (kRanks - 1), 2 << 20));
}

}  // namespace
}  // namespace hvd
