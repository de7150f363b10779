// hvdrun's flags, and how a command line is split into their values.
#ifndef HVD_LAUNCHER_OPTIONS_FLAGS_H_
#define HVD_LAUNCHER_OPTIONS_FLAGS_H_

#include <map>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace hvd::launcher {

struct Flag {
  enum class Kind : uint8_t {
    kSwitch,
    kText,
    kPath,      // A leading ~ is expanded.
    kList,      // Repeats are joined by commas.
    kPair,      // Takes two words.
    kCount,     // A whole number from 0.
    kPositive,  // A whole number from 1.
    kNumber,    // From 0.
    kFraction,
    kMebibytes,  // Its variable counts bytes.
    kLogLevel,
    kCompression,
  };
  // The flag's spellings, separated by spaces. The first is its key in Arguments::values.
  const char* names = "";
  Kind kind = Kind::kSwitch;
  const char* help = nullptr;  // Null for a flag that has no meaning in hvd.
  const char* off_names = "";  // The spellings that turn a switch off.
  const char* variable = "";   // Carries the value to the ranks. A leading ! inverts a switch.
  const char* config_key = "";
};

std::span<const Flag> AllFlags();
// The flag's first spelling.
std::string KeyOf(const Flag& flag);
std::string Usage();

struct Arguments {
  std::map<std::string, std::string> values;  // Switches are "1" or "0".
  std::vector<std::string> command;
};

// `words` starts with the program's name. Not thread-safe.
absl::StatusOr<Arguments> ParseArguments(std::vector<std::string> words);

// Returns the value as the flag's variable holds it. An error reads "must be ...", and the caller
// puts the name of the flag or key in front.
absl::StatusOr<std::string> CheckValue(const Flag& flag, const std::string& value);

}  // namespace hvd::launcher

#endif  // HVD_LAUNCHER_OPTIONS_FLAGS_H_
