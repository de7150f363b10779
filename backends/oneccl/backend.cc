#include "backends/oneccl/backend.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <vector>

#include "absl/strings/str_cat.h"
#include "backends/element_payload.h"
#include "backends/oneccl/worker_process.h"
#include "platform/status_macros.h"

namespace hvd::oneccl {
namespace {

using Spans = std::span<const std::span<std::byte>>;

class Communicator final : public Collectives {
 public:
  Communicator(WorkerProcess& worker, Group group, int id)
      : worker_(worker),
        group_(std::move(group)),
        id_(id),
        prefix_("oneccl/" + group_.name + "/") {}
  ~Communicator() override { Call({.verb = Verb::kClose}).IgnoreError(); }

  absl::Status Open() { return Call({.verb = Verb::kOpen, .position = group_.position}); }

  absl::Status Allreduce(void* data, int64_t count, DType dtype, ReduceOp op) override {
    if (count == 0 || size() == 1) return worker_.Health();
    if (op != ReduceOp::kSum || !IsFloat(dtype) || IsHalf(dtype)) {
      ElementPayload payload(data, dtype, op);
      return AllreducePayload(payload, count);
    }
    HVD_ASSIGN_OR_RETURN(std::byte* const staged, Stage(count * SizeOf(dtype)));
    std::memcpy(staged, data, count * SizeOf(dtype));
    HVD_RETURN_IF_ERROR(Call({.verb = Verb::kSum, .dtype = dtype, .count = count}));
    // Sites may hold different NaNs. A copy through the arithmetic makes those equal.
    const void* const sums = staged;
    Reduce(dtype, op, {&sums, 1}, {&data, 1}, count, {.factor = 2, .divisor = 2});
    return absl::OkStatus();
  }

  absl::Status AllreducePayload(Payload& payload, int64_t units) override {
    std::vector<int64_t> offsets(size() + 1);
    for (int at = 0; at < size(); ++at) offsets[at + 1] = Range{0, units}.Part(at, size()).end;
    HVD_RETURN_IF_ERROR(ReduceScatterPayload(payload, offsets));
    payload.Seal({offsets[group_.position], offsets[group_.position + 1]});
    for (int64_t& offset : offsets) offset *= payload.unit_bytes();
    return Allgather(payload.Wire({}).data(), offsets);
  }

  absl::Status ReduceScatter(void* data, std::span<const int64_t> offsets, DType dtype,
                             ReduceOp op) override {
    ElementPayload payload(data, dtype, op);
    return ReduceScatterPayload(payload, offsets);
  }

  // oneCCL knows no weights, uneven slices, complex numbers or NaN rules, so here it only carries
  // the bytes: each site receives all copies of its slice, and reduces them.
  absl::Status ReduceScatterPayload(Payload& payload, std::span<const int64_t> offsets) override {
    if (offsets.back() == 0) return worker_.Health();
    const Range mine{offsets[group_.position], offsets[group_.position + 1]};
    const size_t slice_bytes = payload.Wire(mine).size();
    copies_.resize(std::max(copies_.size(), slice_bytes * size()));
    std::vector<std::span<std::byte>> sends(size());
    std::vector<std::span<std::byte>> receives(size());
    for (int at = 0; at < size(); ++at) {
      const Range slice{offsets[at], offsets[at + 1]};
      if (at != group_.position) payload.Seal(slice);
      sends[at] = payload.Wire(slice);
      receives[at] = std::span(copies_).subspan(at * slice_bytes, slice_bytes);
    }
    HVD_RETURN_IF_ERROR(Alltoall(sends, receives));
    int ranks = group_.weights[group_.position];
    for (int at = 0; at < size(); ++at) {
      if (at == group_.position) continue;
      payload.Merge(mine, ranks, {receives[at].data(), group_.weights[at]});
      ranks += group_.weights[at];
    }
    return absl::OkStatus();
  }

  absl::Status Broadcast(std::span<std::byte> data, int root) override {
    if (data.empty() || size() == 1) return worker_.Health();
    HVD_ASSIGN_OR_RETURN(std::byte* const staged, Stage(std::ssize(data)));
    if (root == group_.position) std::ranges::copy(data, staged);
    HVD_RETURN_IF_ERROR(
        Call({.verb = Verb::kBroadcast, .position = root, .count = std::ssize(data)}));
    if (root != group_.position) std::copy_n(staged, data.size(), data.begin());
    return absl::OkStatus();
  }

  absl::Status Allgather(std::byte* data, std::span<const int64_t> offsets) override {
    if (offsets.back() == offsets.front() || size() == 1) return worker_.Health();
    std::vector<std::span<std::byte>> shares(size());
    for (int at = 0; at < size(); ++at) shares[at] = {data + offsets[at], data + offsets[at + 1]};
    std::vector<std::span<std::byte>> sends(size());
    sends[group_.position] = shares[group_.position];
    return Exchange(Verb::kAllgather, sends, shares);
  }

  absl::Status Alltoall(Spans sends, Spans receives) override {
    if (size() == 1) return worker_.Health();
    std::vector<std::span<std::byte>> out(sends.begin(), sends.end());
    std::vector<std::span<std::byte>> in(receives.begin(), receives.end());
    // Each site sends itself one byte, because a site with nothing to send would skip the call.
    std::byte token{};
    out[group_.position] = in[group_.position] = {&token, 1};
    return Exchange(Verb::kAlltoall, out, in);
  }

 private:
  int size() const { return static_cast<int>(group_.sites.size()); }

  absl::Status Call(Command command) {
    if (size() == 1) return worker_.Health();
    command.group = id_;
    command.sites = size();
    return worker_.Call(command, prefix_);
  }

  absl::StatusOr<std::byte*> Stage(int64_t bytes) {
    HVD_ASSIGN_OR_RETURN(std::byte* const segment, worker_.Segment(DataOffset(size()) + bytes));
    return segment + DataOffset(size());
  }

  absl::Status Exchange(Verb verb, Spans sends, Spans receives) {
    std::vector<int64_t> sizes;
    for (const Spans side : {sends, receives}) {
      for (const std::span<std::byte> data : side) sizes.push_back(std::ssize(data));
    }
    HVD_ASSIGN_OR_RETURN(std::byte * at,
                         Stage(std::accumulate(sizes.begin(), sizes.end(), int64_t{1})));
    std::byte* const segment = at - DataOffset(size());
    std::ranges::copy(std::as_bytes(std::span(sizes)), segment);
    for (const std::span<std::byte> data : sends) at = std::ranges::copy(data, at).out;
    ++at;  // oneCCL takes equal addresses for an overlap, even if nothing is sent.
    HVD_RETURN_IF_ERROR(Call({.verb = verb, .results_at = at - segment}));
    for (const std::span<std::byte> data : receives) {
      std::copy_n(at, data.size(), data.begin());
      at += data.size();
    }
    return absl::OkStatus();
  }

  WorkerProcess& worker_;
  const Group group_;
  const int id_;
  const std::string prefix_;
  std::vector<std::byte> copies_;
};

class OneCclBackend final : public Backend {
 public:
  explicit OneCclBackend(std::unique_ptr<WorkerProcess> worker) : worker_(std::move(worker)) {}

  absl::StatusOr<std::unique_ptr<Collectives>> Open(const Group& group) override {
    auto communicator = std::make_unique<Communicator>(*worker_, group, next_id_++);
    HVD_RETURN_IF_ERROR(communicator->Open());
    return communicator;
  }

  void Abort() override { worker_->Abort(); }

 private:
  std::unique_ptr<WorkerProcess> worker_;
  int next_id_ = 0;
};

}  // namespace
}  // namespace hvd::oneccl

namespace hvd {

absl::StatusOr<std::unique_ptr<Backend>> MakeOneCclBackend(const OneCclOptions& options,
                                                           KeyValueStore& store) {
  HVD_ASSIGN_OR_RETURN(auto worker, oneccl::WorkerProcess::Start(options, store));
  return std::make_unique<oneccl::OneCclBackend>(std::move(worker));
}

}  // namespace hvd
