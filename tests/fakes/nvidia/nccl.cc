// Stands in for NCCL, in the same library as the fake driver. Messages are files in $TMPDIR.
#include "backends/cuda/nccl.h"

#include <unistd.h>

#include <atomic>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <vector>

#include "tests/fakes/stream.h"
#include "window/reduce/kernels.h"

using hvd::DType;
using hvd::cuda::Nccl;
using hvd::fake::Stream;
using Result = Nccl::Result;
using Type = Nccl::Type;

namespace {

constexpr std::array kDTypes = {DType::kInt8,    DType::kUint8,   DType::kInt32,   DType::kUint32,
                                DType::kInt64,   DType::kUint64,  DType::kFloat16, DType::kFloat32,
                                DType::kFloat64, DType::kBfloat16};

struct Comm {
  std::string Path(int from, int to) {
    const int64_t number = counts[{from, to}]++;
    return prefix + std::to_string(from) + "-" + std::to_string(to) + "-" + std::to_string(number);
  }
  void Send(int to, const void* data, size_t bytes) {
    const std::string path = Path(rank, to);
    std::ofstream(path + ".part").write(static_cast<const char*>(data), bytes);
    std::filesystem::rename(path + ".part", path);
    if (to == rank) --counts[{rank, rank}];
  }
  void Receive(int from, void* data, size_t bytes) {
    const std::string path = Path(from, rank);
    hvd::fake::WaitFor([&] { return aborted || std::filesystem::exists(path); });
    if (aborted) return;
    if (std::filesystem::file_size(path) != bytes) std::abort();
    std::ifstream(path).read(static_cast<char*>(data), bytes);
    std::filesystem::remove(path);
  }

  const std::string prefix;
  const int size, rank;
  std::map<std::pair<int, int>, int64_t> counts;
  std::atomic<bool> aborted{false};
  // As in non-blocking NCCL, work reaches the stream only some time after its call.
  Stream* stream = nullptr;
  std::vector<std::function<void()>> sends, receives;
};

Comm& Begin(Nccl::Comm handle, void* stream) {
  Comm& comm = *reinterpret_cast<Comm*>(handle);
  if (stream) comm.stream = static_cast<Stream*>(stream);
  return comm;
}

}  // namespace

extern "C" {

Result ncclGetVersion(int* version) {
  *version = 22809;
  return Result::kSuccess;
}
const char* ncclGetErrorString(Result) { return "refused by the fake"; }
const char* ncclGetLastError(Nccl::Comm) { return ""; }
Result ncclGetUniqueId(Nccl::UniqueId* id) {
  static std::atomic<int> serial{0};
  std::snprintf(id->bytes, sizeof(id->bytes), "nccl-%d-%d-", getpid(), serial++);
  return Result::kSuccess;
}
Result ncclCommInitRankConfig(Nccl::Comm* comm, int size, Nccl::UniqueId id, int rank,
                              Nccl::Config*) {
  *comm = reinterpret_cast<Nccl::Comm>(
      new Comm{std::filesystem::temp_directory_path() / id.bytes, size, rank});
  return Result::kInProgress;
}
Result ncclCommFinalize(Nccl::Comm) { return Result::kInProgress; }
Result ncclCommAbort(Nccl::Comm handle) {
  Comm& comm = Begin(handle, nullptr);
  comm.aborted = true;
  if (comm.stream) comm.stream->Synchronize();
  delete &comm;
  return Result::kSuccess;
}
Result ncclCommGetAsyncError(Nccl::Comm handle, Result* state) {
  Comm& comm = Begin(handle, nullptr);
  for (auto* phase : {&comm.sends, &comm.receives}) {
    for (auto& work : std::exchange(*phase, {})) comm.stream->Add(std::move(work));
  }
  return *state = Result::kSuccess;
}
Result ncclGroupStart() { return Result::kSuccess; }
Result ncclGroupEnd() { return Result::kInProgress; }

// hvd passes only the byte type to ncclSend, ncclRecv, ncclBroadcast and ncclAllGather.
Result ncclSend(const void* from, size_t bytes, Type, int peer, Nccl::Comm handle, void* stream) {
  Comm& comm = Begin(handle, stream);
  comm.sends.emplace_back([=, &comm] { comm.Send(peer, from, bytes); });
  return Result::kSuccess;
}
Result ncclRecv(void* to, size_t bytes, Type, int peer, Nccl::Comm handle, void* stream) {
  Comm& comm = Begin(handle, stream);
  comm.receives.emplace_back([=, &comm] { comm.Receive(peer, to, bytes); });
  return Result::kSuccess;
}
Result ncclBroadcast(const void* from, void* to, size_t bytes, Type type, int root,
                     Nccl::Comm handle, void* stream) {
  const Comm& comm = Begin(handle, stream);
  for (int peer = 0; peer < comm.size && comm.rank == root; ++peer) {
    ncclSend(from, bytes, type, peer, handle, stream);
  }
  return ncclRecv(to, bytes, type, root, handle, stream);
}
Result ncclAllGather(const void* from, void* to, size_t bytes, Type type, Nccl::Comm handle,
                     void* stream) {
  for (int root = 0; root < Begin(handle, stream).size; ++root) {
    ncclBroadcast(from, static_cast<char*>(to) + root * bytes, bytes, type, root, handle, stream);
  }
  return Result::kSuccess;
}

Result ncclAllReduce(const void* from, void* to, size_t count, Type type, Nccl::Op op,
                     Nccl::Comm handle, void* stream) {
  using hvd::ReduceOp;
  Comm& comm = Begin(handle, stream);
  const DType dtype = kDTypes.at(static_cast<int>(type));
  const size_t bytes = count * SizeOf(dtype);
  const auto all = std::make_shared<std::vector<char>>(comm.size * bytes);
  ncclAllGather(from, all->data(), bytes, Type::kUint8, handle, stream);
  comm.receives.emplace_back([=, size = comm.size] {
    std::vector<const void*> inputs;
    for (int rank = 0; rank < size; ++rank) inputs.push_back(all->data() + rank * bytes);
    constexpr std::array kOps = {ReduceOp::kSum, ReduceOp::kProduct, ReduceOp::kMax,
                                 ReduceOp::kMin};
    hvd::Reduce(dtype, kOps.at(static_cast<int>(op)), inputs, {&to, 1}, count);
  });
  return Result::kInProgress;
}
}
