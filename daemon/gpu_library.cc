#include "daemon/gpu_library.h"

#include "backends/gpu/loader.h"
#include "platform/status_macros.h"

namespace hvd {

bool GpuLibrary::Ready() {
  if (!loader_.joinable()) {
    loader_ = std::jthread([this] {
      nccl_ = Load();
      ready_ = true;
      loop_.Post([] {});
    });
  }
  return ready_;
}

absl::Status GpuLibrary::Load() {
  HVD_ASSIGN_OR_RETURN(driver_, LoadGpuDriver());
  return driver_->NcclVersion(NcclLibraryPath()).status();
}

}  // namespace hvd
