// The host's libfabric, loaded at run time.
#ifndef HVD_BACKENDS_FABRIC_LIBRARY_H_
#define HVD_BACKENDS_FABRIC_LIBRARY_H_

#include <rdma/fabric.h>
#include <rdma/fi_errno.h>

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"

namespace hvd::fabric {

// The oldest library that will do. Newer ones keep this version's behaviour for us.
inline constexpr uint32_t kApiVersion = FI_VERSION(1, 11);

// All other calls are inline functions of the headers, which go through their objects' tables.
struct Library {
  // The library is never unloaded, since its providers patch the allocator and keep threads.
  static absl::StatusOr<Library> Load(const std::string& path);

  std::string Version() const;
  // "<action>: <reason>", for a call's result of either sign.
  std::string Explain(const std::string& action, int64_t result) const;

  decltype(&fi_version) version = nullptr;
  decltype(&fi_getinfo) getinfo = nullptr;
  decltype(&fi_dupinfo) dupinfo = nullptr;
  decltype(&fi_freeinfo) freeinfo = nullptr;
  decltype(&fi_fabric) fabric = nullptr;
  decltype(&fi_strerror) strerror = nullptr;
};

}  // namespace hvd::fabric

#endif  // HVD_BACKENDS_FABRIC_LIBRARY_H_
