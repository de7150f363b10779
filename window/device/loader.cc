#include "window/device/loader.h"

#include <dlfcn.h>
#include <unistd.h>

#include <cstdlib>

#include "absl/strings/str_cat.h"
#include "platform/process.h"

namespace hvd {
namespace {

// The folder `horovod`, whether this code runs in its lib/ or in its bin/.
std::string PackageFolder() { return FolderOf(reinterpret_cast<void*>(&PackageFolder)) + "/.."; }

}  // namespace

std::string GpuLibraryPath() {
  const char* chosen = std::getenv("HVD_CUDA_LIBRARY");
  return chosen ? chosen : PackageFolder() + "/lib/libhvd_cuda.so";
}

absl::StatusOr<std::unique_ptr<GpuDriver>> LoadGpuDriver() {
  void* library = dlopen(GpuLibraryPath().c_str(), RTLD_NOW | RTLD_LOCAL);
  void* make = library ? dlsym(library, kGpuDriverSymbol) : nullptr;
  if (!make) {
    return absl::UnimplementedError(
        absl::StrCat("GPU tensors need a build of hvd with CUDA: ", dlerror()));
  }
  return std::unique_ptr<GpuDriver>(reinterpret_cast<MakeGpuDriverFunction>(make)());
}

std::string NcclLibraryPath() {
  if (const char* chosen = std::getenv("HVD_NCCL_LIBRARY")) return chosen;
  const std::string wheel = PackageFolder() + "/../nvidia/nccl/lib/libnccl.so.2";
  return access(wheel.c_str(), R_OK) == 0 ? wheel : "libnccl.so.2";
}

}  // namespace hvd
