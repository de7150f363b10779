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
  // which is how it carries a message above this limit. Its remote writes have a race of their own.
  if (!absl::StartsWith(Setting("FI_PROVIDER"), "tcp")) return;
  setenv("FI_OFI_RXM_EAGER_LIMIT", std::to_string(Options().piece_bytes).c_str(), 0);
}

}  // namespace hvd::fabric
