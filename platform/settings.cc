#include "platform/settings.h"

#include <fcntl.h>

#include <array>
#include <climits>
#include <cstdlib>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "platform/fd.h"

namespace hvd {

std::string Setting(const char* name, const std::string& fallback) {
  const char* value = std::getenv(name);
  return value != nullptr && *value != '\0' ? value : fallback;
}

absl::StatusOr<int> NumberSetting(const char* name, int lowest, int highest) {
  const std::string text = Setting(name);
  if (int value = 0; absl::SimpleAtoi(text, &value) && value >= lowest && value <= highest) {
    return value;
  }
  return absl::InvalidArgumentError(
      absl::StrCat(name, text.empty() ? " is not set" : " is \"" + text + "\"",
                   ", but must be a number from ", lowest, " to ", highest));
}

absl::StatusOr<std::string> ReadFile(const std::string& path) {
  constexpr size_t kMaxBytes = 64 << 20;
  const Fd file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file.valid()) return SystemError("can't read " + path);
  std::string text;
  for (std::array<char, 1 << 14> buffer; text.size() <= kMaxBytes;) {
    const ssize_t length = TEMP_FAILURE_RETRY(read(file.get(), buffer.data(), buffer.size()));
    if (length < 0) return SystemError("can't read " + path);
    if (length == 0) return text;
    text.append(buffer.data(), length);
  }
  return absl::InvalidArgumentError(path + " is larger than 64 MiB");
}

std::string MachineName() {
  std::array<char, HOST_NAME_MAX + 1> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

absl::StatusOr<Endpoint> Endpoint::Parse(const std::string& text, int default_port) {
  absl::string_view host = absl::StripAsciiWhitespace(text);
  int port = default_port;
  const size_t colon = host.rfind(':');
  if (colon != host.npos && (colon == host.find(':') || host[colon - 1] == ']')) {
    if (!absl::SimpleAtoi(host.substr(colon + 1), &port)) port = 0;
    host = host.substr(0, colon);
  }
  if (port < 1 || port > UINT16_MAX) {
    return absl::InvalidArgumentError("'" + text + "' is not of the form host:port");
  }
  return Endpoint{std::string(absl::StripSuffix(absl::StripPrefix(host, "["), "]")), port};
}

std::string Endpoint::ToString() const {
  return host.find(':') == host.npos ? absl::StrCat(host, ":", port)
                                     : absl::StrCat("[", host, "]:", port);
}

}  // namespace hvd
