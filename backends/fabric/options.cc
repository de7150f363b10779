#include "backends/fabric/options.h"

#include <cstdlib>

#include "absl/strings/match.h"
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

void PrepareEnvironment() {
  // The tcp provider of libfabric 1.17 crashes if it is closed in the middle of a remote read,
  // which is how it would carry a large message. A remote write is safe.
  if (absl::StartsWith(Setting("FI_PROVIDER"), "tcp")) setenv("FI_OFI_RXM_USE_RNDV_WRITE", "1", 0);
}

}  // namespace hvd::fabric
