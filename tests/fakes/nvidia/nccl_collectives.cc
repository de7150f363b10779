// The fake NCCL's collectives. The calls of one group become one item on the stream, which first
// sends all its messages and then waits for those of the other ranks.
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "tests/fakes/nvidia/address_space.h"
#include "tests/fakes/nvidia/counters.h"
#include "tests/fakes/nvidia/nccl_comm.h"
#include "window/reduce/kernels.h"

namespace hvd::fake {
namespace {

struct Transfer {
  int peer;
  const void* data;
  size_t bytes;
  std::optional<std::pair<DType, ReduceOp>> reduction;  // With what `data` already holds.
};

struct Group {
  int depth = 0;
  ncclResult_t error = ncclSuccess;
  CommPtr comm;
  cudaStream_t stream = nullptr;
  std::vector<Transfer> sends, receives;
};
thread_local Group group;

DType DTypeOf(ncclDataType_t type) {
  return std::map<ncclDataType_t, DType>{
      {ncclInt8, DType::kInt8},       {ncclUint8, DType::kUint8},
      {ncclInt32, DType::kInt32},     {ncclUint32, DType::kUint32},
      {ncclInt64, DType::kInt64},     {ncclUint64, DType::kUint64},
      {ncclFloat16, DType::kFloat16}, {ncclFloat32, DType::kFloat32},
      {ncclFloat64, DType::kFloat64}, {ncclBfloat16, DType::kBfloat16}}
      .at(type);
}

ReduceOp OpOf(ncclRedOp_t op) {
  return std::map<ncclRedOp_t, ReduceOp>{{ncclSum, ReduceOp::kSum},
                                         {ncclProd, ReduceOp::kProduct},
                                         {ncclMax, ReduceOp::kMax},
                                         {ncclMin, ReduceOp::kMin}}
      .at(op);
}

size_t BytesOf(size_t count, ncclDataType_t type) { return count * SizeOf(DTypeOf(type)); }

void CountBytesOut(const Comm& comm, int64_t bytes) {
  Count("nccl_bytes_out", bytes);
  if (Has("nccl-hosts")) Count("nccl_bytes_out_of_" + comm.hosts[comm.rank], bytes);
}

// A ring leaves each host once. The host's first rank counts the bytes on that link.
void CountRing(const Comm& comm, int64_t bytes) {
  const std::string& host = comm.hosts[comm.rank];
  if (std::ranges::find(comm.hosts, host) - comm.hosts.begin() != comm.rank) return;
  if (std::ranges::count(comm.hosts, host) < comm.size) CountBytesOut(comm, bytes);
}

void Receive(Comm& comm, const Transfer& transfer, bool wrong_sums) {
  std::optional<std::string> message;
  for (int pause = 100; !(message = comm.mail.Take(transfer.peer)); pause += pause / 2) {
    if (comm.aborted) return;
    usleep(pause = std::min(pause, 2000));
  }
  if (message->size() != transfer.bytes) Crash("the ranks of a communicator made different calls");
  void* data = const_cast<void*>(transfer.data);
  if (!transfer.reduction)
    return static_cast<void>(std::memcpy(data, message->data(), transfer.bytes));
  // As in a ring, each partial result is rounded.
  const auto [dtype, op] = *transfer.reduction;
  const void* inputs[] = {data, message->data()};
  hvd::Reduce(dtype, op, inputs, {&data, 1}, transfer.bytes / SizeOf(dtype));
  if (wrong_sums) Spoil(AddressOf(data), transfer.bytes);
}

CUresult Run(const Group& calls, int64_t number) {
  Comm& comm = *calls.comm;
  const auto strikes = [&](const char* fault) { return Strikes(fault, number, comm.subject()); };
  if (strikes("nccl-error")) comm.state = Refuse(ncclRemoteError, "a peer has gone");
  Await([&] { return comm.aborted || !(strikes("nccl-hangs") || strikes("nccl-error")); });
  if (comm.aborted) return CUDA_SUCCESS;
  for (const Transfer& it : calls.sends) {
    FAKE_TRY(CheckAccess(comm.gpu, AddressOf(it.data), it.bytes, false));
  }
  for (const Transfer& it : calls.receives) {
    FAKE_TRY(CheckAccess(comm.gpu, AddressOf(it.data), it.bytes, true));
  }
  const Unlocked unlocked;
  for (const Transfer& it : calls.sends) {
    comm.mail.Send(it.peer, {static_cast<const char*>(it.data), it.bytes});
  }
  for (const Transfer& it : calls.receives) Receive(comm, it, strikes("nccl-wrong-sums"));
  return CUDA_SUCCESS;
}

ncclResult_t EndGroup() {
  if (group.depth == 0) return Refuse(ncclInvalidUsage, "no group is open");
  if (--group.depth > 0) return group.error;
  const Group calls = std::exchange(group, {});
  if (calls.error != ncclSuccess || !calls.comm) return calls.error;
  StreamPtr stream;
  if (FindStream(calls.stream, stream) != CUDA_SUCCESS || stream->context->gpu != calls.comm->gpu) {
    return Refuse(ncclUnhandledCudaError, "the stream has failed, or belongs to another GPU");
  }
  return StartJob(calls.comm, [calls, stream] {
    const int64_t number = ++calls.comm->launches;
    Count("nccl_launches");
    const CUresult result = Queue(stream, [=] { return Run(calls, number); });
    calls.comm->launched = stream->clock;
    return result == CUDA_SUCCESS ? ncclSuccess : ncclUnhandledCudaError;
  });
}

// Adds a call to the open group, or to one of its own. `peer` is any rank that the call names.
ncclResult_t Add(ncclComm_t handle, cudaStream_t stream, int peer,
                 const std::function<void(const Comm&)>& add) {
  const std::lock_guard lock(Mutex());
  const CommPtr comm = FindComm(handle);
  if (group.comm && (group.comm != comm || group.stream != stream)) {
    Crash("the fake takes only one communicator and one stream in a group");
  }
  if (comm->finalized) Crash("a call on a communicator that has been finalized");
  Count("nccl_calls");
  ++group.depth;
  group.comm = comm;
  group.stream = stream;
  if (peer < 0 || peer >= comm->size) group.error = Refuse(ncclInvalidArgument, "no such rank");
  if (group.error == ncclSuccess) group.error = CheckReady(*comm);
  if (group.error == ncclSuccess) add(*comm);
  return EndGroup();
}

void SendToAll(const Comm& comm, const void* data, size_t bytes) {
  for (int peer = 0; peer < comm.size; ++peer) group.sends.push_back({peer, data, bytes});
}

void ReduceFromAll(const Comm& comm, void* to, size_t bytes, ncclDataType_t type, ncclRedOp_t op) {
  group.receives.push_back({0, to, bytes});
  for (int peer = 1; peer < comm.size; ++peer) {
    group.receives.push_back({peer, to, bytes, {{DTypeOf(type), OpOf(op)}}});
  }
}

}  // namespace

extern "C" {

ncclResult_t ncclGroupStart() {
  ++group.depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  const std::lock_guard lock(Mutex());
  return EndGroup();
}

ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t handle, cudaStream_t stream) {
  return Add(handle, stream, peer, [&](const Comm& comm) {
    group.sends.push_back({peer, from, BytesOf(count, type)});
    if (comm.hosts[peer] != comm.hosts[comm.rank]) CountBytesOut(comm, BytesOf(count, type));
  });
}

ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t type, int peer, ncclComm_t handle,
                      cudaStream_t stream) {
  return Add(handle, stream, peer, [&](const Comm&) {
    group.receives.push_back({peer, to, BytesOf(count, type)});
  });
}

ncclResult_t ncclBroadcast(const void* from, void* to, size_t count, ncclDataType_t type, int root,
                           ncclComm_t handle, cudaStream_t stream) {
  return Add(handle, stream, root, [&](const Comm& comm) {
    const size_t bytes = BytesOf(count, type);
    if (comm.rank == root) SendToAll(comm, from, bytes);
    group.receives.push_back({root, to, bytes});
    // The ring's last host, the one before the root's, passes nothing on.
    int last = root;
    do {
      last = (last + comm.size - 1) % comm.size;
    } while (last != root && comm.hosts[last] == comm.hosts[root]);
    if (comm.hosts[comm.rank] != comm.hosts[last]) CountRing(comm, bytes);
  });
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclComm_t handle, cudaStream_t stream) {
  return Add(handle, stream, 0, [&](const Comm& comm) {
    const size_t bytes = BytesOf(count, type);
    SendToAll(comm, from, bytes);
    for (int peer = 0; peer < comm.size; ++peer) {
      group.receives.push_back({peer, static_cast<char*>(to) + peer * bytes, bytes});
    }
    CountRing(comm, bytes * (comm.size - 1));
  });
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t handle, cudaStream_t stream) {
  return Add(handle, stream, 0, [&](const Comm& comm) {
    const size_t bytes = BytesOf(count, type);
    SendToAll(comm, from, bytes);
    ReduceFromAll(comm, to, bytes, type, op);
    CountRing(comm, 2 * bytes * (comm.size - 1) / comm.size);
  });
}

ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t handle, cudaStream_t stream) {
  return Add(handle, stream, 0, [&](const Comm& comm) {
    const size_t bytes = BytesOf(count, type);
    for (int peer = 0; peer < comm.size; ++peer) {
      group.sends.push_back({peer, static_cast<const char*>(from) + peer * bytes, bytes});
    }
    ReduceFromAll(comm, to, bytes, type, op);
    CountRing(comm, bytes * (comm.size - 1));
  });
}

ncclResult_t ncclReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t handle, cudaStream_t stream) {
  return Add(handle, stream, root, [&](const Comm& comm) {
    const size_t bytes = BytesOf(count, type);
    group.sends.push_back({root, from, bytes});
    if (comm.rank == root) ReduceFromAll(comm, to, bytes, type, op);
    // The chain begins after the root, so it leaves the root's host only if it begins there.
    const bool begins_with_root = comm.hosts[(root + 1) % comm.size] == comm.hosts[root];
    if (comm.hosts[comm.rank] != comm.hosts[root] || begins_with_root) CountRing(comm, bytes);
  });
}

}  // extern "C"
}  // namespace hvd::fake
