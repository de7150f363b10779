#include "daemon/encryption.h"

#include "absl/strings/str_cat.h"

namespace hvd {
namespace {

absl::Status NotEncrypted(absl::string_view setting, absl::string_view library,
                          absl::string_view advice) {
  return absl::InvalidArgumentError(absl::StrCat("with HVD_ENCRYPT=1, ", setting,
                                                 " is refused, because hvd can't encrypt ", library,
                                                 "'s connections; ", advice));
}

}  // namespace

absl::Status ConfineToEncrypted(const Variables& variables, Settings& settings) {
  if (settings.use_oneccl) return NotEncrypted("HOROVOD_CPU_OPERATIONS=ccl", "oneCCL", "unset it");
  if (settings.transport != TransportKind::kTcp) {
    return NotEncrypted("HVD_TRANSPORT=" + variables.at("HVD_TRANSPORT"),
                        settings.transport == TransportKind::kGloo ? "Gloo" : "libfabric",
                        "unset it");
  }
  std::vector<GpuRoute>& routes = settings.negotiation.routes.wanted;
  for (const GpuRoute route : routes) {
    if (route == GpuRoute::kPeerPinned || route == GpuRoute::kPinned) continue;
    return NotEncrypted(absl::StrCat("the route \"", NameOf(route), "\" in HVD_GPU_ROUTE"), "NCCL",
                        "choose peer-pinned or pinned");
  }
  if (routes.empty()) routes = {GpuRoute::kPeerPinned, GpuRoute::kPinned};
  return absl::OkStatus();
}

}  // namespace hvd
