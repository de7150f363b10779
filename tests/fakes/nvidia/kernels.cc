#include "tests/fakes/nvidia/kernels.h"

#include <map>
#include <string>

// Included last, because its headers define CUDA's keywords as empty macros.
#include "backends/cuda/kernels.cu"

namespace hvd::fake {

using Kernel = void (*)(cuda::Launch);

CUfunction FindKernel(const char* name) {
#define HVD_ENTRY(type) \
  { "hvd_move_" #type, cuda::hvd_move_##type }
  const std::map<std::string, Kernel> kernels = {
      HVD_ENTRY(uint8),     HVD_ENTRY(int8),      HVD_ENTRY(uint16),  HVD_ENTRY(int16),
      HVD_ENTRY(uint32),    HVD_ENTRY(int32),     HVD_ENTRY(uint64),  HVD_ENTRY(int64),
      HVD_ENTRY(float16),   HVD_ENTRY(bfloat16),  HVD_ENTRY(float32), HVD_ENTRY(float64),
      HVD_ENTRY(complex64), HVD_ENTRY(complex128)};
  return reinterpret_cast<CUfunction>(kernels.at(name));
}

void RunKernel(CUfunction kernel, unsigned blocks, unsigned threads, const cuda::Launch& launch) {
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) {
      reinterpret_cast<Kernel>(kernel)(launch);
    }
  }
}

}  // namespace hvd::fake
