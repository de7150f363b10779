#include "backends/fabric/options.h"

#include "absl/strings/str_split.h"
#include "platform/settings.h"

namespace hvd::fabric {

Options Options::FromEnvironment() {
  Options options;
  options.library = Setting("HVD_FABRIC_LIBRARY", options.library);
  options.devices =
      absl::StrSplit(Setting("HVD_FABRIC_DEVICE"), absl::ByAnyChar(", "), absl::SkipEmpty());
  return options;
}

}  // namespace hvd::fabric
