// The part of NCCL's C ABI that hvd uses, which has been the same since 2.14. It is declared here
// and looked up at run time, so that the build needs no NCCL.
#ifndef HVD_BACKENDS_CUDA_NCCL_H_
#define HVD_BACKENDS_CUDA_NCCL_H_

#include <cstddef>
#include <string>

#include "absl/status/statusor.h"

namespace hvd::cuda {

struct Nccl {
  static constexpr int kOldestVersion = 21400;  // The first with non-blocking communicators.

  enum class Result : int { kSuccess = 0, kInProgress = 7 };
  enum class Op : int { kSum, kProduct, kMax, kMin };
  enum class Type : int {
    kInt8,
    kUint8,
    kInt32,
    kUint32,
    kInt64,
    kUint64,
    kFloat16,
    kFloat32,
    kFloat64,
    kBfloat16,
  };
  using Comm = struct Opaque*;
  struct UniqueId {
    char bytes[128];
  };
  // NCCL takes defaults for the fields that came after `version`.
  struct Config {
    size_t size = sizeof(Config);
    unsigned magic = 0xcafebeef;
    unsigned version = kOldestVersion;
    int blocking = 0;
  };

  static absl::StatusOr<Nccl> Load(const std::string& library);

  int version = 0;
  Result (*GetUniqueId)(UniqueId* id);
  Result (*CommInitRankConfig)(Comm* comm, int size, UniqueId id, int rank, Config* config);
  Result (*CommFinalize)(Comm comm);
  Result (*CommDestroy)(Comm comm);
  Result (*CommAbort)(Comm comm);
  Result (*CommGetAsyncError)(Comm comm, Result* state);
  const char* (*GetErrorString)(Result result);
  const char* (*GetLastError)(Comm comm);
  Result (*GroupStart)();
  Result (*GroupEnd)();
  Result (*AllReduce)(const void* from, void* to, size_t count, Type, Op, Comm, void* stream);
  // `count` is what each rank receives.
  Result (*ReduceScatter)(const void* from, void* to, size_t count, Type, Op, Comm, void* stream);
  Result (*Reduce)(const void* from, void* to, size_t count, Type, Op, int root, Comm,
                   void* stream);
  Result (*Broadcast)(const void* from, void* to, size_t count, Type, int root, Comm, void* stream);
  Result (*AllGather)(const void* from, void* to, size_t count, Type, Comm, void* stream);
  Result (*Send)(const void* from, size_t count, Type, int peer, Comm, void* stream);
  Result (*Recv)(void* to, size_t count, Type, int peer, Comm, void* stream);
};

}  // namespace hvd::cuda

#endif  // HVD_BACKENDS_CUDA_NCCL_H_
