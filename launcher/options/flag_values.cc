#include <pwd.h>
#include <unistd.h>

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "launcher/options/flags.h"
#include "platform/settings.h"

namespace hvd::launcher {
namespace {

// No shell has seen a path that comes from a config file, or after the = of a flag.
std::string ExpandHome(const std::string& path) {
  if (!absl::StartsWith(path, "~")) return path;
  const size_t slash = std::min(path.find('/'), path.size());
  const std::string user = path.substr(1, slash - 1);
  const std::string home = user.empty() ? Setting("HOME") : "";
  if (!home.empty()) return home + path.substr(slash);
  const passwd* account = user.empty() ? getpwuid(getuid()) : getpwnam(user.c_str());
  return account ? account->pw_dir + path.substr(slash) : path;
}

}  // namespace

absl::StatusOr<std::string> CheckValue(const Flag& flag, const std::string& value) {
  using enum Flag::Kind;
  const auto expect = [&](bool valid, const char* what) -> absl::StatusOr<std::string> {
    if (valid) return value;
    return absl::InvalidArgumentError(absl::StrCat("must be ", what, ", not '", value, "'"));
  };
  int whole = -1;
  double number = -1;
  const bool is_count = absl::SimpleAtoi(value, &whole) && whole >= 0;
  const bool is_number = absl::SimpleAtod(value, &number) && number >= 0 && number < 1e12;
  switch (flag.kind) {
    case kSwitch:
      return (value == "1") != (flag.variable[0] == '!') ? "1" : "0";
    case kCount:
      return expect(is_count, "a whole number from 0");
    case kPositive:
      return expect(is_count && whole > 0, "a whole number from 1");
    case kFraction:
      return expect(is_number && number <= 1, "from 0 to 1");
    case kMebibytes:
      if (is_number) return absl::StrCat(static_cast<int64_t>(number * (1 << 20)));
      [[fallthrough]];
    case kNumber:
      return expect(is_number, "a number from 0");
    case kLogLevel:
      for (const char* level : {"TRACE", "DEBUG", "INFO", "WARNING", "ERROR", "FATAL"}) {
        if (absl::EqualsIgnoreCase(value, level)) return level;
      }
      return expect(false, flag.help);
    case kCompression:
      for (const char* method : {"none", "fp16", "bf16", "int8"}) {
        if (absl::EqualsIgnoreCase(value, method)) return method;
      }
      return expect(false, "none, fp16, bf16 or int8");
    case kPath:
      return ExpandHome(value);
    default:
      return value;
  }
}

}  // namespace hvd::launcher
