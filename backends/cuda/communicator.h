#ifndef HVD_BACKENDS_CUDA_COMMUNICATOR_H_
#define HVD_BACKENDS_CUDA_COMMUNICATOR_H_

#include "backends/cuda/cuda_gpu.h"

namespace hvd::cuda {

absl::StatusOr<std::unique_ptr<Communicator>> Connect(CudaGpu& gpu,
                                                      const CommunicatorOptions& options,
                                                      KeyValueStore& store);

}  // namespace hvd::cuda

#endif  // HVD_BACKENDS_CUDA_COMMUNICATOR_H_
