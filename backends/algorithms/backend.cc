#include "backends/algorithms/backend.h"

#include <algorithm>
#include <bit>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "backends/algorithms/halving.h"
#include "backends/algorithms/ring.h"
#include "backends/algorithms/tree.h"
#include "backends/element_payload.h"
#include "platform/status_macros.h"

namespace hvd {
namespace {

absl::Status CheckOp(DType dtype, ReduceOp op) {
  if (op == ReduceOp::kAdasum || (op == ReduceOp::kAverage && !IsHalf(dtype))) {
    return absl::InvalidArgumentError(
        absl::StrCat("A back end has no ", NameOf(op), " of ", NameOf(dtype)));
  }
  return absl::OkStatus();
}

std::vector<Range> SlicesAt(std::span<const int64_t> offsets) {
  std::vector<Range> slices(offsets.size() - 1);
  for (size_t i = 0; i < slices.size(); ++i) slices[i] = {offsets[i], offsets[i + 1]};
  return slices;
}

// Picks an algorithm for each call. The choice uses only what all sites know, so they all agree.
class GroupCollectives final : public Collectives {
 public:
  GroupCollectives(AlgorithmContext& context, const Group& group)
      : context_(context),
        sites_(group.sites),
        tree_(context, group),
        ring_(context, group),
        halving_(context, group) {
    if (ring_.size() > context.options.largest_ring) grid_.emplace(context, group);
  }

  absl::Status Connect() {
    std::vector<int> peers = sites_;
    if (ring_.size() > context_.options.largest_mesh) {
      peers = tree_.Peers();
      std::ranges::copy(ring_.Peers(), std::back_inserter(peers));
      if (grid_) std::ranges::copy(grid_->Peers(), std::back_inserter(peers));
    }
    std::erase(peers, sites_[ring_.position()]);
    return context_.transport.Connect(peers);
  }

  absl::Status Allreduce(void* data, int64_t count, DType dtype, ReduceOp op) override {
    HVD_RETURN_IF_ERROR(CheckOp(dtype, op));
    if (IsTrivial(count)) return context_.transport.AwaitSends();
    ElementPayload payload(data, dtype, op);
    return InRounds(payload, count, TakesTree(count * SizeOf(dtype)));
  }

  // Always uses a ring. In the tree, two sites compute each sum, and lossy payloads would make
  // their results differ.
  absl::Status AllreducePayload(Payload& payload, int64_t units) override {
    if (!IsTrivial(units)) return InRounds(payload, units, /*by_tree=*/false);
    payload.Seal({0, units});
    return context_.transport.AwaitSends();
  }

  absl::Status ReduceScatter(void* data, std::span<const int64_t> offsets, DType dtype,
                             ReduceOp op) override {
    HVD_RETURN_IF_ERROR(CheckOp(dtype, op));
    ElementPayload payload(data, dtype, op);
    return ReduceScatterPayload(payload, offsets);
  }

  // Both ways send each byte once. A ring adds while it sends, and halving takes fewer steps.
  absl::Status ReduceScatterPayload(Payload& payload, std::span<const int64_t> offsets) override {
    if (IsTrivial(offsets.back())) return context_.transport.AwaitSends();
    const std::vector<Range> slices = SlicesAt(offsets);
    return TakesTree(offsets.back() * payload.unit_bytes()) || grid_
               ? halving_.ReduceScatter(payload, slices)
               : ring_.ReduceScatter(payload, slices);
  }

  absl::Status Broadcast(std::span<std::byte> data, int root) override {
    const int64_t bytes = std::ssize(data);
    if (IsTrivial(bytes)) return context_.transport.AwaitSends();
    // Compares two costs: the tree's root sends all the data in every step, and a ring's pipeline
    // takes time to fill.
    const auto tree_steps = static_cast<int64_t>(std::bit_width(sites_.size() - 1));
    const int64_t segment = std::min(bytes / 2, context_.options.segment_bytes);
    const bool tree_is_faster = bytes * tree_steps <= bytes + (ring_.size() - 2) * segment;
    return TakesTree(bytes) || tree_is_faster ? tree_.Broadcast(data, root)
                                              : ring_.Broadcast(data, root);
  }

  absl::Status Allgather(std::byte* data, std::span<const int64_t> offsets) override {
    const int64_t bytes = offsets.back() - offsets.front();
    if (IsTrivial(bytes)) return context_.transport.AwaitSends();
    // The tree sends at most twice a ring's bytes. With many sites, that costs less than the ring's
    // N steps.
    if (TakesTree(bytes) || grid_) return tree_.Allgather(data, offsets);
    Payload payload(data, 1);
    return ring_.Allgather(payload, SlicesAt(offsets));
  }

  absl::Status Alltoall(std::span<const std::span<std::byte>> sends,
                        std::span<const std::span<std::byte>> receives) override {
    Transport& transport = context_.transport;
    // Each site starts with its successor, so that they don't all send to site 0 at once.
    std::vector<int> order;
    std::vector<int> peers;
    for (int distance = 1; distance < ring_.size(); ++distance) {
      const int at = (ring_.position() + distance) % ring_.size();
      if (sends[at].empty() && receives[at].empty()) continue;
      order.push_back(at);
      peers.push_back(sites_[at]);
    }
    HVD_RETURN_IF_ERROR(transport.Connect(peers));
    for (const int at : order) {
      if (!receives[at].empty()) HVD_RETURN_IF_ERROR(transport.Receive(sites_[at], receives[at]));
    }
    for (const int at : order) {
      if (!sends[at].empty()) HVD_RETURN_IF_ERROR(transport.Send(sites_[at], sends[at]));
    }
    for (const int at : order) {
      if (!receives[at].empty()) HVD_RETURN_IF_ERROR(transport.AwaitReceive());
    }
    return transport.AwaitSends();
  }

 private:
  // A trivial call has nothing to send, and only reports an earlier failure.
  bool IsTrivial(int64_t size) const { return size == 0 || sites_.size() == 1; }
  bool TakesTree(int64_t bytes) const { return bytes <= context_.options.tree_threshold_bytes; }

  absl::Status InRounds(Payload& payload, int64_t units, bool by_tree) {
    const int64_t per_round =
        std::max<int64_t>(1, context_.options.round_bytes / payload.unit_bytes());
    for (int64_t at = 0; at < units; at += per_round) {
      const Range round = {at, std::min(units, at + per_round)};
      HVD_RETURN_IF_ERROR(by_tree ? tree_.Allreduce(payload, round)
                          : grid_ ? grid_->Allreduce(payload, round)
                                  : ring_.Allreduce(payload, round));
    }
    return absl::OkStatus();
  }

  AlgorithmContext& context_;
  std::vector<int> sites_;
  Tree tree_;
  Ring ring_;
  Halving halving_;
  std::optional<Grid> grid_;
};

class AlgorithmBackend final : public Backend {
 public:
  AlgorithmBackend(std::unique_ptr<Transport> transport, const AlgorithmOptions& options)
      : transport_(std::move(transport)), context_{*transport_, options, {}} {}

  absl::StatusOr<std::unique_ptr<Collectives>> Open(const Group& group) override {
    auto collectives = std::make_unique<GroupCollectives>(context_, group);
    HVD_RETURN_IF_ERROR(collectives->Connect());
    return collectives;
  }

  void SetTreeThreshold(int64_t bytes) override { context_.options.tree_threshold_bytes = bytes; }
  void Abort() override { transport_->Abort(); }

 private:
  std::unique_ptr<Transport> transport_;
  AlgorithmContext context_;
};

}  // namespace

std::unique_ptr<Backend> MakeBackend(std::unique_ptr<Transport> transport,
                                     const AlgorithmOptions& options) {
  return std::make_unique<AlgorithmBackend>(std::move(transport), options);
}

}  // namespace hvd
