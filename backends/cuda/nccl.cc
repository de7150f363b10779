#include "backends/cuda/nccl.h"

#include <dlfcn.h>

#include "absl/strings/str_cat.h"

namespace hvd::cuda {

absl::StatusOr<Nccl> Nccl::Load(const std::string& library) {
  void* handle = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!handle) return absl::NotFoundError(dlerror());
  const auto find = [&]<typename Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(handle, name));
    return function != nullptr;
  };
  Nccl nccl{};
  Result (*get_version)(int*) = nullptr;
  if (find(get_version, "ncclGetVersion") && get_version(&nccl.version) == Result::kSuccess &&
      nccl.version >= kOldestVersion && find(nccl.GetUniqueId, "ncclGetUniqueId") &&
      find(nccl.CommInitRankConfig, "ncclCommInitRankConfig") &&
      find(nccl.CommFinalize, "ncclCommFinalize") && find(nccl.CommDestroy, "ncclCommDestroy") &&
      find(nccl.CommAbort, "ncclCommAbort") &&
      find(nccl.CommGetAsyncError, "ncclCommGetAsyncError") &&
      find(nccl.GetErrorString, "ncclGetErrorString") &&
      find(nccl.GetLastError, "ncclGetLastError") && find(nccl.GroupStart, "ncclGroupStart") &&
      find(nccl.GroupEnd, "ncclGroupEnd") && find(nccl.AllReduce, "ncclAllReduce") &&
      find(nccl.ReduceScatter, "ncclReduceScatter") && find(nccl.Reduce, "ncclReduce") &&
      find(nccl.Broadcast, "ncclBroadcast") && find(nccl.AllGather, "ncclAllGather") &&
      find(nccl.Send, "ncclSend") && find(nccl.Recv, "ncclRecv")) {
    return nccl;
  }
  return absl::NotFoundError(absl::StrCat(library, " is not NCCL 2.14 or later"));
}

}  // namespace hvd::cuda
