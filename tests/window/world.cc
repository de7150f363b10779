#include "tests/window/world.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>

#include "window/host_mover.h"

namespace hvd {
namespace {

// What one site gave to a collective between sites.
struct Call {
  Kind kind;
  std::span<std::byte> data;
  int root = 0;
  std::vector<int64_t> offsets;
  std::vector<std::span<std::byte>> sends, receives;
};

struct Recorder final : Collectives {
  absl::Status Add(Kind kind, void* data, int64_t bytes, std::span<const int64_t> offsets = {}) {
    calls.push_back({.kind = kind,
                     .data = {static_cast<std::byte*>(data), static_cast<size_t>(bytes)},
                     .offsets = {offsets.begin(), offsets.end()}});
    return absl::OkStatus();
  }
  absl::Status Allreduce(void* data, int64_t count, DType dtype, ReduceOp) override {
    return Add(Kind::kAllreduce, data, count * SizeOf(dtype));
  }
  absl::Status ReduceScatter(void* data, std::span<const int64_t> offsets, DType dtype,
                             ReduceOp) override {
    std::vector<int64_t> bytes(offsets.begin(), offsets.end());
    for (int64_t& offset : bytes) offset *= SizeOf(dtype);
    return Add(Kind::kReducescatter, data, bytes.back(), bytes);
  }
  absl::Status Broadcast(std::span<std::byte> data, int root) override {
    calls.push_back({Kind::kBroadcast, data, root});
    return absl::OkStatus();
  }
  absl::Status Allgather(std::byte* data, std::span<const int64_t> offsets) override {
    return Add(Kind::kAllgather, data, offsets.back(), offsets);
  }
  absl::Status Alltoall(std::span<const std::span<std::byte>> sends,
                        std::span<const std::span<std::byte>> receives) override {
    calls.push_back({.kind = Kind::kAlltoall,
                     .sends = {sends.begin(), sends.end()},
                     .receives = {receives.begin(), receives.end()}});
    return absl::OkStatus();
  }

  std::vector<Call> calls;
};

void Require(bool condition, const char* what) {
  if (!condition) throw std::logic_error(what);
}

// Carries out one collective, given every site's call.
void CarryOut(const std::vector<Call>& calls, std::vector<int64_t>& sent) {
  const Kind kind = calls[0].kind;
  World::Bytes whole(calls[0].data.size());
  const auto owns = [&](int site, int64_t at) {
    return at >= calls[site].offsets[site] && at < calls[site].offsets[site + 1];
  };
  for (int site = 0; site < calls.size(); ++site) {
    const Call& call = calls[site];
    Require(
        call.kind == kind && call.data.size() == whole.size() && call.offsets == calls[0].offsets,
        "the sites' calls differ");
    for (int64_t at = 0; at < whole.size(); ++at) {
      const bool gives =
          TraitsOf(kind).reduces || (kind == Kind::kBroadcast ? site == call.root : owns(site, at));
      if (!gives) continue;
      whole[at] = std::byte(int(whole[at]) + int(call.data[at]));
      if (kind != Kind::kReducescatter || !owns(site, at)) ++sent[site];
    }
    for (int to = 0; to < call.sends.size(); ++to) {
      if (to == site) continue;
      Require(call.sends[to].size() == calls[to].receives[site].size(), "a message's sizes differ");
      std::ranges::copy(call.sends[to], calls[to].receives[site].begin());
      sent[site] += std::ssize(call.sends[to]);
    }
  }
  for (int site = 0; site < calls.size(); ++site) {
    for (int64_t at = 0; at < whole.size(); ++at) {
      const bool gets = kind != Kind::kReducescatter || owns(site, at);
      calls[site].data[at] = gets ? whole[at] : ~whole[at];
    }
  }
}

// Counts what is put, and checks that no move leaves a slot.
class CountingRunner final : public Runner {
 public:
  CountingRunner(Window window, int64_t& put) : window_(std::move(window)), put_(put) {}

  void Add(const Move& move) override {
    const int64_t bytes = move.count * SizeOf(move.dtype);
    if (move.result) CheckWithinSlot(move.result, bytes);
    if (move.row_count > 0)
      CheckWithinSlot(move.rows, (move.row_count - 1) * move.row_bytes + bytes);
    if (move.result && move.row_count == 0) put_ += bytes;
    HostMover().Add(move);
  }
  uint64_t Observe(const Counter& counter, uint64_t) override { return counter.load(); }
  void Publish(Counter& counter, uint64_t value) override { counter.store(value); }
  bool is_stream() const override { return false; }
  bool HasRoom() override { return true; }

 private:
  void CheckWithinSlot(const std::byte* data, int64_t bytes) const {
    const auto fits = [&](const auto& rings, int64_t slot_bytes) {
      return std::ranges::any_of(rings, [&](const std::byte* ring) {
        const uintptr_t at = reinterpret_cast<uintptr_t>(data) - reinterpret_cast<uintptr_t>(ring);
        return at < slot_bytes * window_.shape.depth && at % slot_bytes + bytes <= slot_bytes;
      });
    };
    Require(fits(window_.parts, window_.shape.slot_bytes) ||
                fits(window_.rails, window_.shape.rail_slot_bytes),
            "a move leaves its slot");
  }

  const Window window_;
  int64_t& put_;
};

}  // namespace

World::World(const std::vector<int>& host_of_rank, const Geometry& geometry,
             const std::optional<DevicesChosen>& devices) {
  std::vector<int> ranks(host_of_rank.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  const int hosts = std::ranges::max(host_of_rank) + 1;
  for (int host = 0; host < hosts; ++host) {
    placements_.push_back(Placement::OnHosts(ranks, host_of_rank, host));
  }
  if (!devices) {
    std::vector<Window> windows;
    for (const Placement& placement : placements_) {
      const WindowShape shape = WindowShape::OnHost(placement, geometry);
      std::byte* slots = parts_.emplace_back(shape.bytes()).data();
      windows.push_back({shape,
                         counters_.emplace_back(placement.size_here()),
                         {&exchanged_.emplace_back(), shape.exchanged},
                         {slots},
                         {slots}});
    }
    for (const int rank : ranks) {
      Add(rank, placements_[host_of_rank[rank]], windows[host_of_rank[rank]]);
    }
    return;
  }
  std::vector<std::shared_ptr<SharedMemory>> shared(hosts);
  for (const int rank : ranks) {
    const int host = host_of_rank[rank];
    DeviceRoute& own =
        routes_.emplace_back(SetSegment(placements_[host], geometry, host_of_rank), *devices, rank);
    if (!shared[host]) shared[host] = SharedMemory::Create(own.shared_bytes()).value();
    own.Attach(shared[host]);
    parts_.emplace_back(own.part_bytes());
  }
  for (const int rank : ranks) {
    const DeviceRoute& own = routes_[rank];
    std::vector<std::byte*> addresses;
    for (const int member : own.placement().here()) addresses.push_back(parts_[member].data());
    Add(rank, own.placement(), own.WindowAt(own.shared().data(), addresses));
  }
}

void World::Add(int rank, const Placement& placement, const Window& window) {
  const int seat = placement.SeatOf(rank);
  members_.emplace_back(placement, window, seat, std::make_unique<CountingRunner>(window, put_));
  for (int rail = 0; seat == 0 && rail < window.exchange.size(); ++rail) {
    rails_[rail].try_emplace(placement.site, placement, window, -1);
  }
}

World::Cost World::Run(const Batch& batch, const std::vector<std::vector<Operand>>& operands,
                       std::mt19937& random) {
  Cost cost{.sent = std::vector<int64_t>(viewpoint(0).placement->sites.size())};
  const uint64_t steps_before = members_[0].passed();
  put_ = 0;
  for (int rank = 0; rank < size(); ++rank) {
    std::vector<Task> tasks = TasksOf(batch);
    std::span<const Operand> rest = operands[rank];
    for (Task& task : tasks) {
      task.operands = rest.first(task.item->request->signature.tensors.size());
      rest = rest.subspan(task.operands.size());
    }
    members_[rank].Enqueue(MakeTransfers(viewpoint(rank), tasks));
  }
  for (auto& [rail, sites] : rails_) {
    for (auto& [site, lane] : sites) lane.Enqueue(MakeTransfers(lane.viewpoint(), TasksOf(batch)));
  }
  while (!std::ranges::all_of(members_, &Lane::idle)) {
    members_[random() % size()].Advance();
    if (!rails_.empty()) TryExchange(static_cast<int>(random() % rails_.size()), cost);
  }
  cost.put = put_;
  cost.steps = static_cast<int64_t>(members_[0].passed() - steps_before);
  return cost;
}

void World::TryExchange(int rail, Cost& cost) {
  std::map<int, Lane>& sites = rails_[rail];
  if (!std::ranges::all_of(sites, [&](auto& site) { return site.second.CanExchange(); })) return;
  Recorder recorder;
  for (auto& [site, lane] : sites) Require(lane.Exchange(rail, recorder).ok(), "a failed exchange");
  if (recorder.calls.empty()) return;
  Require(recorder.calls.size() == sites.size(), "a site has made no call");
  CarryOut(recorder.calls, cost.sent);
}

}  // namespace hvd
