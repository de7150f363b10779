// The CUDA driver, looked up at run time so that this library loads on machines without one.
#ifndef HVD_BACKENDS_CUDA_API_H_
#define HVD_BACKENDS_CUDA_API_H_

#include <cuda.h>

#include <memory>

#include "absl/status/statusor.h"

// clang-format off
#define HVD_CUDA_FUNCTIONS(X)                                                                     \
  X(cuInit) X(cuGetErrorString) X(cuDeviceGet) X(cuDeviceGetCount) X(cuDeviceGetUuid)             \
  X(cuDeviceGetAttribute) X(cuDevicePrimaryCtxRetain) X(cuDevicePrimaryCtxRelease)                \
  X(cuCtxPushCurrent) X(cuCtxPopCurrent) X(cuCtxGetStreamPriorityRange)                           \
  X(cuStreamCreateWithPriority) X(cuStreamDestroy) X(cuStreamQuery) X(cuStreamSynchronize)        \
  X(cuStreamWaitEvent) X(cuStreamWaitValue64) X(cuStreamWriteValue64)                             \
  X(cuEventCreate) X(cuEventDestroy) X(cuEventRecord)                                             \
  X(cuModuleLoadData) X(cuModuleUnload) X(cuModuleGetFunction) X(cuFuncGetAttribute)              \
  X(cuLaunchKernel) X(cuLaunchHostFunc) X(cuMemcpyAsync)                                          \
  X(cuMemHostRegister) X(cuMemHostUnregister) X(cuMemHostGetDevicePointer)                        \
  X(cuMemPoolCreate) X(cuMemPoolDestroy) X(cuMemPoolSetAttribute) X(cuMemAllocFromPoolAsync)      \
  X(cuMemFreeAsync) X(cuMemGetAllocationGranularity) X(cuMemCreate) X(cuMemRelease)               \
  X(cuMemExportToShareableHandle) X(cuMemImportFromShareableHandle) X(cuMemAddressReserve)        \
  X(cuMemAddressFree) X(cuMemMap) X(cuMemUnmap) X(cuMemSetAccess)
// clang-format on

namespace hvd::cuda {

struct Api {
  static absl::StatusOr<std::shared_ptr<const Api>> Load();

  // A failure reads "<action>: <the driver's words>".
  absl::Status Check(CUresult result, absl::string_view action) const;

#define HVD_DECLARE(name) decltype(&::name) name = nullptr;
  HVD_CUDA_FUNCTIONS(HVD_DECLARE)
#undef HVD_DECLARE
};

}  // namespace hvd::cuda

#endif  // HVD_BACKENDS_CUDA_API_H_
