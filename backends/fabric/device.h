// Chooses one of libfabric's providers, and a device of it.
#ifndef HVD_BACKENDS_FABRIC_DEVICE_H_
#define HVD_BACKENDS_FABRIC_DEVICE_H_

#include <memory>
#include <string>

#include "backends/fabric/library.h"
#include "backends/fabric/options.h"

namespace hvd::fabric {

using Info = std::unique_ptr<fi_info, decltype(&fi_freeinfo)>;

struct Device {
  std::string provider() const { return info->fabric_attr->prov_name; }
  std::string name() const { return info->domain_attr->name; }
  // False for providers such as `tcp`, which are taken only if FI_PROVIDER names them.
  bool IsRdma() const;

  Library library;
  Info info;
};

// Unless `options` name devices, it prefers the one that has the agent's numeric `address`.
absl::StatusOr<Device> ChooseDevice(const Options& options, const std::string& address);

}  // namespace hvd::fabric

#endif  // HVD_BACKENDS_FABRIC_DEVICE_H_
