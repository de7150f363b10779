#include "backends/cuda/communicator.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "backends/cuda/nccl.h"
#include "platform/status_macros.h"

namespace hvd::cuda {
namespace {

using Result = Nccl::Result;
using Type = Nccl::Type;

// The exact mean of 16-bit floats connects every pair of GPUs, so it is limited to this many.
constexpr int kMostSitesForExactMean = 64;

struct NativeReduction {
  Type type;
  Nccl::Op op;
  int parts = 1;  // How many NCCL elements make one of ours.
};

// Empty where NCCL has no such reduction, or where its Min or Max would drop a NaN.
std::optional<NativeReduction> Native(DType dtype, ReduceOp op) {
  const bool orders = op == ReduceOp::kMin || op == ReduceOp::kMax;
  if (op == ReduceOp::kAverage || dtype == DType::kInt16 || dtype == DType::kUint16 ||
      (IsFloat(dtype) && orders) || (IsComplex(dtype) && op != ReduceOp::kSum)) {
    return std::nullopt;
  }
  if (dtype == DType::kBool) {
    const bool any = op == ReduceOp::kSum || op == ReduceOp::kMax;
    return NativeReduction{Type::kUint8, any ? Nccl::Op::kMax : Nccl::Op::kMin};
  }
  constexpr std::array<Type, kDTypeCount> kTypes = {
      Type::kUint8,   Type::kInt8,    Type{},       Type{},         Type::kUint32,
      Type::kInt32,   Type::kUint64,  Type::kInt64, Type::kFloat16, Type::kBfloat16,
      Type::kFloat32, Type::kFloat64, Type{},       Type::kFloat32, Type::kFloat64};
  constexpr std::array<Nccl::Op, kReduceOpCount> kOps = {
      Nccl::Op{}, Nccl::Op::kSum, Nccl::Op{}, Nccl::Op::kMin, Nccl::Op::kMax, Nccl::Op::kProduct};
  return NativeReduction{kTypes[static_cast<size_t>(dtype)], kOps[static_cast<size_t>(op)],
                         IsComplex(dtype) ? 2 : 1};
}

class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(Nccl nccl, CudaGpu& gpu, CommunicatorOptions options)
      : nccl_(nccl),
        gpu_(gpu),
        options_(std::move(options)),
        sites_(static_cast<int>(options_.group.sites.size())),
        position_(options_.group.position) {}

  ~NcclCommunicator() override {
    const Context::Scope scope(gpu_.context());
    if (comm_) nccl_.CommAbort(comm_);
    if (scratch_) gpu_.Free(scratch_, gpu_.stream());
  }

  absl::Status Connect(KeyValueStore& store) {
    const Context::Scope scope(gpu_.context());
    const std::string key = "nccl/" + options_.group.name;
    Nccl::UniqueId id{};
    if (position_ == 0) {
      HVD_RETURN_IF_ERROR(Check(nccl_.GetUniqueId(&id)));
      HVD_RETURN_IF_ERROR(store.Set(key, {id.bytes, sizeof(id.bytes)}));
    } else {
      HVD_ASSIGN_OR_RETURN(const std::string bytes, store.Get(key));
      bytes.copy(id.bytes, sizeof(id.bytes));
    }
    Nccl::Config config;
    return Finish(nccl_.CommInitRankConfig(&comm_, sites_, id, position_, &config));
  }

  absl::Status Allreduce(void* data, int64_t count, DType dtype, ReduceOp op) override {
    auto* bytes = static_cast<std::byte*>(data);
    if (op == ReduceOp::kAverage && sites_ > kMostSitesForExactMean) {
      const std::vector<int>& weights = options_.group.weights;
      gpu_.Run(std::array{Move{.dtype = dtype,
                               .count = count,
                               .rows = bytes,
                               .row_count = 1,
                               .scale = {static_cast<double>(weights[position_]),
                                         std::reduce(weights.begin(), weights.end())},
                               .overwrite_rows = true}});
      op = ReduceOp::kSum;
    }
    const std::optional<NativeReduction> native = Native(dtype, op);
    if (!native) return sites_ == 1 ? absl::OkStatus() : ReduceBySlices(bytes, count, dtype, op);
    const Context::Scope scope(gpu_.context());
    return Finish(nccl_.AllReduce(data, data, count * native->parts, native->type, native->op,
                                  comm_, gpu_.stream()));
  }

  absl::Status Broadcast(std::span<std::byte> data, int root) override {
    return Together([&] { QueueBroadcast(data, root); });
  }

  absl::Status Allgather(std::byte* data, std::span<const int64_t> offsets) override {
    const int64_t each = offsets[1] - offsets[0];
    const auto differs = [&](int64_t begin, int64_t end) { return end - begin != each; };
    return Together([&] {
      if (std::ranges::adjacent_find(offsets, differs) == offsets.end()) {
        nccl_.AllGather(data + offsets[position_], data + offsets[0], each, Type::kUint8, comm_,
                        gpu_.stream());
        return;
      }
      for (int site = 0; site < sites_; ++site) {
        QueueBroadcast({data + offsets[site], data + offsets[site + 1]}, site);
      }
    });
  }

  absl::Status Alltoall(std::span<const std::span<std::byte>> sends,
                        std::span<const std::span<std::byte>> receives) override {
    return Together([&] {
      for (int site = 0; site < sites_; ++site) {
        if (site != position_) QueueSwap(site, sends[site], receives[site]);
      }
    });
  }

  absl::Status Poll() override {
    Result state = Result::kSuccess;
    HVD_RETURN_IF_ERROR(Check(nccl_.CommGetAsyncError(comm_, &state)));
    return Check(state);
  }

  absl::StatusOr<bool> Flush() override {
    const Context::Scope scope(gpu_.context());
    if (!std::exchange(flushing_, true)) HVD_RETURN_IF_ERROR(Check(nccl_.CommFinalize(comm_)));
    Result state = Result::kSuccess;
    HVD_RETURN_IF_ERROR(Check(nccl_.CommGetAsyncError(comm_, &state)));
    HVD_RETURN_IF_ERROR(Check(state));
    return state == Result::kSuccess;
  }

 private:
  // Each site gathers one slice from all, reduces it with our own kernel, and shares the result.
  // That sends as many bytes as a ring does.
  absl::Status ReduceBySlices(std::byte* data, int64_t count, DType dtype, ReduceOp op) {
    constexpr int64_t kAlignment = 16;
    const int64_t bytes = count * SizeOf(dtype);
    if (!scratch_) {
      HVD_ASSIGN_OR_RETURN(scratch_, gpu_.Allocate(options_.chunk_bytes + sites_ * kAlignment));
    }
    const int64_t row_bytes =
        (bytes + sites_ * kAlignment - 1) / (sites_ * kAlignment) * kAlignment;
    std::vector<int64_t> offsets;
    for (int site = 0; site <= sites_; ++site) offsets.push_back(std::min(bytes, site * row_bytes));
    const auto slice = [&](int site) {
      return std::span(data + offsets[site], data + offsets[site + 1]);
    };
    const std::span<std::byte> own = slice(position_);
    HVD_RETURN_IF_ERROR(Together([&] {
      for (int site = 0; site < sites_; ++site) {
        QueueSwap(site, slice(site), {scratch_ + site * row_bytes, own.size()});
      }
    }));

    Move move{.dtype = dtype,
              .op = op,
              .count = std::ssize(own) / SizeOf(dtype),
              .rows = scratch_,
              .row_bytes = row_bytes,
              .row_count = sites_,
              .result = own.data()};
    std::span<const int> weights;
    if (op == ReduceOp::kAverage) {
      weights = options_.group.weights;
      move.op = ReduceOp::kSum;
      move.scale.divisor = std::reduce(weights.begin(), weights.end());
    }
    gpu_.RunWeighted(move, weights);
    return Allgather(data, offsets);
  }

  // Call between GroupStart() and GroupEnd(). NCCL reports errors from GroupEnd().
  void QueueBroadcast(std::span<std::byte> data, int root) {
    if (data.empty()) return;
    nccl_.Broadcast(data.data(), data.data(), data.size(), Type::kUint8, root, comm_,
                    gpu_.stream());
  }
  void QueueSwap(int site, std::span<std::byte> out, std::span<std::byte> in) {
    if (!out.empty()) nccl_.Send(out.data(), out.size(), Type::kUint8, site, comm_, gpu_.stream());
    if (!in.empty()) nccl_.Recv(in.data(), in.size(), Type::kUint8, site, comm_, gpu_.stream());
  }
  absl::Status Together(const auto& queue) {
    const Context::Scope scope(gpu_.context());
    HVD_RETURN_IF_ERROR(Check(nccl_.GroupStart()));
    queue();
    return Finish(nccl_.GroupEnd());
  }

  // Waits until the call's work is on the stream, so that work queued later runs after it.
  absl::Status Finish(Result state) {
    for (int turn = 0; state == Result::kInProgress; ++turn) {
      if (options_.cancelled()) return absl::CancelledError("the generation has ended");
      std::this_thread::sleep_for(std::chrono::microseconds(turn < 200 ? 5 : 500));
      HVD_RETURN_IF_ERROR(Check(nccl_.CommGetAsyncError(comm_, &state)));
    }
    return Check(state);
  }

  absl::Status Check(Result result) const {
    if (result == Result::kSuccess || result == Result::kInProgress) return absl::OkStatus();
    return absl::UnavailableError(absl::StrCat("NCCL has failed: ", nccl_.GetErrorString(result),
                                               ": ", nccl_.GetLastError(comm_)));
  }

  const Nccl nccl_;
  CudaGpu& gpu_;
  const CommunicatorOptions options_;
  const int sites_, position_;
  Nccl::Comm comm_ = nullptr;
  std::byte* scratch_ = nullptr;
  bool flushing_ = false;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Communicator>> Connect(CudaGpu& gpu,
                                                      const CommunicatorOptions& options,
                                                      KeyValueStore& store) {
  HVD_ASSIGN_OR_RETURN(const Nccl nccl, Nccl::Load(options.library));
  auto communicator = std::make_unique<NcclCommunicator>(nccl, gpu, options);
  HVD_RETURN_IF_ERROR(communicator->Connect(store));
  return communicator;
}

}  // namespace hvd::cuda
