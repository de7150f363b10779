#include "backends/cuda/communicator.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "backends/cuda/call_thread.h"
#include "backends/cuda/nccl.h"
#include "backends/cuda/slices.h"
#include "platform/status_macros.h"

namespace hvd::cuda {
namespace {

using Result = Nccl::Result;
using Type = Nccl::Type;

// The exact mean of 16-bit floats connects every pair of hosts, so it is limited to this many.
constexpr int kMostHostsForExactMean = 64;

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

bool AreEvenlySpaced(std::span<const int64_t> offsets) {
  const int64_t each = offsets[1] - offsets[0];
  const auto differs = [&](int64_t begin, int64_t end) { return end - begin != each; };
  return std::ranges::adjacent_find(offsets, differs) == offsets.end();
}

// Before NCCL 2.27, what a non-blocking call leaves to be done lives in thread-local variables. An
// abort from another thread, or a call on another communicator, then corrupts it. So all calls on
// one communicator are made by a thread that serves no other.
class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(Nccl nccl, CudaGpu& gpu, CommunicatorOptions options)
      : nccl_(nccl),
        gpu_(gpu),
        options_(std::move(options)),
        sites_(static_cast<int>(options_.group.sites.size())),
        position_(options_.group.position),
        slicer_(options_.group, options_.hosts) {}

  ~NcclCommunicator() override {
    thread_.Call([&] {
      const Context::Scope scope(gpu_.context());
      if (comm_) (flushed_ && failure_.ok() ? nccl_.CommDestroy : nccl_.CommAbort)(comm_);
      FreeScratch();
    });
  }

  absl::Status Connect(KeyValueStore& store) {
    const std::string key = "nccl/" + options_.group.name;
    Nccl::UniqueId id{};
    if (position_ == 0) {
      HVD_RETURN_IF_ERROR(OnThread([&] { return Check(nccl_.GetUniqueId(&id)); }));
      HVD_RETURN_IF_ERROR(store.Set(key, {id.bytes, sizeof(id.bytes)}));
    } else {
      HVD_ASSIGN_OR_RETURN(const std::string bytes, store.Get(key));
      bytes.copy(id.bytes, sizeof(id.bytes));
    }
    Nccl::Config config;
    return OnThread(
        [&] { return Finish(nccl_.CommInitRankConfig(&comm_, sites_, id, position_, &config)); });
  }

  absl::Status Allreduce(void* data, int64_t count, DType dtype, ReduceOp op) override {
    return OnThread([&] { return Reduce(static_cast<std::byte*>(data), count, dtype, op); });
  }

  absl::Status ReduceScatter(void* data, std::span<const int64_t> offsets, DType dtype,
                             ReduceOp op) override {
    return OnThread(
        [&] { return ReduceToOwners(static_cast<std::byte*>(data), offsets, dtype, op); });
  }

  absl::Status Broadcast(std::span<std::byte> data, int root) override {
    return OnThread([&] { return Together([&] { QueueBroadcast(data, root); }); });
  }

  absl::Status Allgather(std::byte* data, std::span<const int64_t> offsets) override {
    return OnThread([&] { return Together([&] { QueueAllgather(data, offsets); }); });
  }

  absl::Status Alltoall(std::span<const std::span<std::byte>> sends,
                        std::span<const std::span<std::byte>> receives) override {
    const auto queue = [&] {
      for (int site = 0; site < sites_; ++site) {
        if (site != position_) QueueSwap(site, sends[site], receives[site]);
      }
    };
    return OnThread([&] { return Together(queue); });
  }

  absl::Status Poll() override {
    return OnThread([&] { return Check(State()); });
  }

  absl::StatusOr<bool> Flush() override {
    HVD_RETURN_IF_ERROR(OnThread([&] {
      if (!std::exchange(flushing_, true)) HVD_RETURN_IF_ERROR(Check(nccl_.CommFinalize(comm_)));
      const Result state = State();
      flushed_ = state == Result::kSuccess;
      return Check(state);
    }));
    return flushed_;
  }

 private:
  // Keeps the first failure, after which NCCL allows nothing but an abort.
  absl::Status OnThread(absl::FunctionRef<absl::Status()> calls) {
    if (!failure_.ok()) return failure_;
    thread_.Call([&] {
      const Context::Scope scope(gpu_.context());
      failure_ = calls();
    });
    return failure_;
  }

  // All that follows runs on `thread_`.

  // Among too many hosts for the exact mean, scales the data so that a sum gives the mean. Returns
  // the operation that is left to do.
  ReduceOp Weigh(std::byte* data, int64_t count, DType dtype, ReduceOp op) {
    if (op != ReduceOp::kAverage || slicer_.host_count() <= kMostHostsForExactMean) return op;
    const std::vector<int>& weights = options_.group.weights;
    gpu_.Run(std::array{Move{.dtype = dtype,
                             .count = count,
                             .rows = data,
                             .row_count = 1,
                             .scale = {static_cast<double>(weights[position_]),
                                       std::reduce(weights.begin(), weights.end())},
                             .overwrite_rows = true}},
             /*through_host=*/false);
    return ReduceOp::kSum;
  }

  absl::Status ReduceToOwners(std::byte* data, std::span<const int64_t> offsets, DType dtype,
                              ReduceOp op) {
    op = Weigh(data, offsets.back(), dtype, op);
    std::vector<std::span<std::byte>> slices(sites_);
    for (int site = 0; site < sites_; ++site) {
      slices[site] = {data + offsets[site] * SizeOf(dtype),
                      data + offsets[site + 1] * SizeOf(dtype)};
    }
    const std::optional<NativeReduction> native = Native(dtype, op);
    if (!native) {
      for (const Round& round : slicer_.PlanScatter(slices)) {
        HVD_RETURN_IF_ERROR(ReduceSlices(round, dtype, op));
      }
      return absl::OkStatus();
    }
    const auto count = [&](int site) {
      return (offsets[site + 1] - offsets[site]) * native->parts;
    };
    if (AreEvenlySpaced(offsets)) {
      return Finish(nccl_.ReduceScatter(data, slices[position_].data(), count(position_),
                                        native->type, native->op, comm_, gpu_.stream()));
    }
    return Together([&] {
      for (int site = 0; site < sites_; ++site) {
        if (count(site) == 0) continue;
        nccl_.Reduce(slices[site].data(), slices[site].data(), count(site), native->type,
                     native->op, site, comm_, gpu_.stream());
      }
    });
  }

  absl::Status Reduce(std::byte* data, int64_t count, DType dtype, ReduceOp op) {
    op = Weigh(data, count, dtype, op);
    if (const std::optional<NativeReduction> native = Native(dtype, op)) {
      return Finish(nccl_.AllReduce(data, data, count * native->parts, native->type, native->op,
                                    comm_, gpu_.stream()));
    }
    const std::vector<Round> rounds = slicer_.Plan({data, data + count * SizeOf(dtype)});
    for (const Round& round : rounds) HVD_RETURN_IF_ERROR(ReduceSlices(round, dtype, op));
    for (auto round = rounds.rbegin(); round != rounds.rend(); ++round) {
      HVD_RETURN_IF_ERROR(ShareSlices(*round));
    }
    return absl::OkStatus();
  }

  // Gathers each team's copies of this site's slice as rows in scratch memory, and reduces them
  // into the slice with our own kernel.
  absl::Status ReduceSlices(const Round& round, DType dtype, ReduceOp op) {
    std::vector<Move> moves;
    int64_t scratch_bytes = 0;
    for (const Team& team : round.teams) {
      moves.push_back({.dtype = dtype,
                       .op = op,
                       .count = std::ssize(team.own) / SizeOf(dtype),
                       .row_bytes = AlignSlice(std::ssize(team.own)),
                       .row_count = static_cast<int>(team.members.size()),
                       .result = team.own.data()});
      scratch_bytes += moves.back().row_bytes * moves.back().row_count;
    }
    HVD_ASSIGN_OR_RETURN(scratch_, gpu_.Allocate(scratch_bytes));
    HVD_RETURN_IF_ERROR(Together([&] {
      std::byte* row = scratch_;
      auto move = moves.begin();
      for (const Team& team : round.teams) {
        move->rows = row;
        for (const Team::Member& member : team.members) {
          QueueSwap(member.site, member.slice, {row, team.own.size()});
          row += move->row_bytes;
        }
        ++move;
      }
    }));
    for (Move& move : moves) {
      if (move.count == 0) continue;
      std::span<const int> weights;
      if (op == ReduceOp::kAverage) {
        weights = round.weights;
        move.op = ReduceOp::kSum;
        move.scale.divisor = std::reduce(weights.begin(), weights.end());
      }
      gpu_.RunWeighted(move, weights);
    }
    // After a failure NCCL may still launch its kernel, so then only the destructor frees this.
    FreeScratch();
    return absl::OkStatus();
  }

  absl::Status ShareSlices(const Round& round) {
    return Together([&] {
      for (const Team& team : round.teams) {
        for (const Team::Member& member : team.members) {
          if (member.site != position_) QueueSwap(member.site, team.own, member.slice);
        }
      }
    });
  }

  void FreeScratch() {
    if (scratch_) gpu_.Free(std::exchange(scratch_, nullptr), gpu_.stream());
  }

  // Call the Queue functions within Together(). NCCL reports their errors from GroupEnd().
  void QueueBroadcast(std::span<std::byte> data, int root) {
    if (data.empty()) return;
    nccl_.Broadcast(data.data(), data.data(), data.size(), Type::kUint8, root, comm_,
                    gpu_.stream());
  }
  void QueueAllgather(std::byte* data, std::span<const int64_t> offsets) {
    if (AreEvenlySpaced(offsets)) {
      nccl_.AllGather(data + offsets[position_], data + offsets[0], offsets[1] - offsets[0],
                      Type::kUint8, comm_, gpu_.stream());
      return;
    }
    for (int site = 0; site < sites_; ++site) {
      QueueBroadcast({data + offsets[site], data + offsets[site + 1]}, site);
    }
  }
  void QueueSwap(int site, std::span<std::byte> out, std::span<std::byte> in) {
    if (!out.empty()) nccl_.Send(out.data(), out.size(), Type::kUint8, site, comm_, gpu_.stream());
    if (!in.empty()) nccl_.Recv(in.data(), in.size(), Type::kUint8, site, comm_, gpu_.stream());
  }
  absl::Status Together(absl::FunctionRef<void()> queue) {
    HVD_RETURN_IF_ERROR(Check(nccl_.GroupStart()));
    queue();
    return Finish(nccl_.GroupEnd());
  }

  // Waits until the call's work is on the stream, so that work queued later runs after it.
  absl::Status Finish(Result state) {
    for (int turn = 0; state == Result::kInProgress; ++turn) {
      if (options_.cancelled()) return absl::CancelledError("the generation has ended");
      std::this_thread::sleep_for(std::chrono::microseconds(turn < 200 ? 5 : 500));
      state = State();
    }
    return Check(state);
  }

  Result State() const {
    Result state = Result::kSuccess;
    const Result asked = nccl_.CommGetAsyncError(comm_, &state);
    return asked == Result::kSuccess ? state : asked;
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
  const Slicer slicer_;
  Nccl::Comm comm_ = nullptr;
  std::byte* scratch_ = nullptr;
  bool flushing_ = false, flushed_ = false;
  absl::Status failure_;
  CallThread thread_{"hvd-nccl"};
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
