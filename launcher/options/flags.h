// hvdrun's command line and config file, as text.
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
  // With spaces between. The first is the key in Arguments::values.
  const char* names = "";
  Kind kind = Kind::kSwitch;
  const char* help = nullptr;  // Null for a flag that has no meaning in hvd.
  const char* off_names = "";  // Those that turn a switch off.
  const char* variable = "";   // What ranks get. A leading ! inverts a switch.
  const char* config_key = "";
};

std::span<const Flag> AllFlags();
std::string KeyOf(const Flag& flag);
std::string Usage();

struct Arguments {
  std::map<std::string, std::string> values;  // Switches are "1" or "0".
  std::vector<std::string> command;
};

// `words` starts with the program's name. Not thread-safe.
absl::StatusOr<Arguments> ParseArguments(std::vector<std::string> words);

// Sets the values that `arguments` lacks. Returns the keys that it does not know.
absl::StatusOr<std::vector<std::string>> ApplyConfig(const std::string& yaml, Arguments& arguments);

}  // namespace hvd::launcher

#endif  // HVD_LAUNCHER_OPTIONS_FLAGS_H_
