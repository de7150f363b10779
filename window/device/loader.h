// Finds the libraries that GPUs need. Nothing here touches CUDA.
#ifndef HVD_WINDOW_DEVICE_LOADER_H_
#define HVD_WINDOW_DEVICE_LOADER_H_

#include <memory>
#include <string>

#include "window/device/gpu.h"

namespace hvd {

// libhvd_cuda.so as installed, or what HVD_CUDA_LIBRARY names. The file need not exist.
std::string GpuLibraryPath();
absl::StatusOr<std::unique_ptr<GpuDriver>> LoadGpuDriver();

// What HVD_NCCL_LIBRARY names; otherwise the NCCL in NVIDIA's wheel, if that is installed beside
// hvd; otherwise a bare name for the system's loader to look up.
std::string NcclLibraryPath();

}  // namespace hvd

#endif  // HVD_WINDOW_DEVICE_LOADER_H_
