#include "daemon/exchange/gpu_library.h"

#include "platform/status_macros.h"
#include "window/device/loader.h"

namespace hvd {

bool GpuLibrary::Ready() {
  loop_.owner().Check();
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
