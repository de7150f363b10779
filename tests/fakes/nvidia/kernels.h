// The kernels' own source, run on the processor thread by thread.
#ifndef HVD_TESTS_FAKES_NVIDIA_KERNELS_H_
#define HVD_TESTS_FAKES_NVIDIA_KERNELS_H_

#include <cuda.h>

#include "backends/cuda/launch.h"

namespace hvd::fake {

CUfunction FindKernel(const char* name);
void RunKernel(CUfunction kernel, unsigned blocks, unsigned threads, const cuda::Launch& launch);

}  // namespace hvd::fake

#endif  // HVD_TESTS_FAKES_NVIDIA_KERNELS_H_
