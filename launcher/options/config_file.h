// The YAML file of --config-file.
#ifndef HVD_LAUNCHER_OPTIONS_CONFIG_FILE_H_
#define HVD_LAUNCHER_OPTIONS_CONFIG_FILE_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "launcher/options/flags.h"

namespace hvd::launcher {

// Adds the file's settings to `arguments`, except those that a flag has set. Returns the keys that
// mean nothing to hvd. An error names the line and the key.
absl::StatusOr<std::vector<std::string>> ApplyConfig(const std::string& yaml, Arguments& arguments);

}  // namespace hvd::launcher

#endif  // HVD_LAUNCHER_OPTIONS_CONFIG_FILE_H_
