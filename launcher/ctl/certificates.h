#ifndef HVD_LAUNCHER_CTL_CERTIFICATES_H_
#define HVD_LAUNCHER_CTL_CERTIFICATES_H_

#include <string>

#include "absl/status/status.h"

namespace hvd::ctl {

// Writes a file for each role of credentials.h, and replaces none. The authority's key is not kept.
absl::Status WriteCertificates(const std::string& folder);

}  // namespace hvd::ctl

#endif  // HVD_LAUNCHER_CTL_CERTIFICATES_H_
