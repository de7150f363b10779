// Memory that several processes share with a GPU.
#ifndef HVD_BACKENDS_CUDA_MEMORY_H_
#define HVD_BACKENDS_CUDA_MEMORY_H_

#include <map>
#include <memory>
#include <mutex>

#include "backends/cuda/context.h"
#include "window/device/gpu.h"

namespace hvd::cuda {

absl::StatusOr<Fd> CreateWindow(const Api& api, CUdevice device, int64_t bytes);
absl::StatusOr<GpuMemory> MapWindow(std::shared_ptr<const Context> context, const Fd& descriptor,
                                    int64_t bytes);

// A process can register a page only once, however many of its GPUs use it. Thread-safe.
class PinnedPages : public std::enable_shared_from_this<PinnedPages> {
 public:
  absl::StatusOr<GpuMemory> Pin(std::shared_ptr<const Context> context, std::span<std::byte> pages);

 private:
  struct Registration {
    std::shared_ptr<const Context> context;
    int users = 0;
  };

  void Unpin(std::byte* start);

  std::mutex mutex_;
  std::map<std::byte*, Registration> registrations_;
};

}  // namespace hvd::cuda

#endif  // HVD_BACKENDS_CUDA_MEMORY_H_
