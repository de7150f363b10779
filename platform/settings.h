// Reads what users configure: environment variables, small files and addresses.
#ifndef HVD_PLATFORM_SETTINGS_H_
#define HVD_PLATFORM_SETTINGS_H_

#include <string>

#include "absl/status/statusor.h"

namespace hvd {

// The value of an environment variable, or `fallback` if it is unset or empty.
std::string Setting(const char* name, const std::string& fallback = "");
absl::StatusOr<int> NumberSetting(const char* name, int lowest, int highest);

// The contents of a file of up to 64 MiB.
absl::StatusOr<std::string> ReadFile(const std::string& path);

std::string MachineName();

struct Endpoint {
  // "host", "host:port", "[v6]:port" or ":port". The host may come out empty.
  static absl::StatusOr<Endpoint> Parse(const std::string& text, int default_port);
  std::string ToString() const;

  std::string host;
  int port = 0;
};

}  // namespace hvd

#endif  // HVD_PLATFORM_SETTINGS_H_
