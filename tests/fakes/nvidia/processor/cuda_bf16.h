#ifndef HVD_TESTS_FAKES_NVIDIA_PROCESSOR_CUDA_BF16_H_
#define HVD_TESTS_FAKES_NVIDIA_PROCESSOR_CUDA_BF16_H_

#include "cuda_fp16.h"

using __nv_bfloat16 = SixteenBits<hvd::DType::kBfloat16>;

#endif  // HVD_TESTS_FAKES_NVIDIA_PROCESSOR_CUDA_BF16_H_
