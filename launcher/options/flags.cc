#include "launcher/options/flags.h"

#include <getopt.h>

#include <algorithm>
#include <deque>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace hvd::launcher {
namespace {

// getopt returns two codes for each flag, one for its names and one for its off_names. They start
// here, above the characters that it returns for one-letter flags.
constexpr int kFirstCode = 256;

}  // namespace

// getopt_long_only has argparse's rules: -np, prefixes of names, and `--flag=value`.
absl::StatusOr<Arguments> ParseArguments(std::vector<std::string> words) {
  std::deque<std::string> names;
  std::vector<option> options;
  std::string letters = "+:";
  std::map<int, int> letter_codes;
  int code = kFirstCode;
  for (const Flag& flag : AllFlags()) {
    const bool takes_value = flag.kind != Flag::Kind::kSwitch;
    for (const char* list : {flag.names, flag.off_names}) {
      for (const absl::string_view name : absl::StrSplit(list, ' ', absl::SkipEmpty())) {
        if (name.size() == 1) {
          absl::StrAppend(&letters, name, takes_value ? ":" : "");
          letter_codes[name[0]] = code;
        } else {
          options.push_back({names.emplace_back(name).c_str(), takes_value, nullptr, code});
        }
      }
      ++code;
    }
  }
  options.push_back({});
  std::vector<char*> argv;
  for (std::string& word : words) argv.push_back(word.data());
  const int count = static_cast<int>(words.size());
  argv.push_back(nullptr);

  Arguments arguments;
  optind = 0;
  for (int at = 1;; at = optind) {
    code = getopt_long_only(count, argv.data(), letters.c_str(), options.data(), nullptr);
    if (code == -1) break;
    if (code == '?') return absl::InvalidArgumentError("unknown or ambiguous flag " + words[at]);
    if (code == ':') return absl::InvalidArgumentError(words[at] + " needs a value");
    if (code < kFirstCode) code = letter_codes.at(code);
    const Flag& flag = AllFlags()[(code - kFirstCode) / 2];
    std::string& value = arguments.values[KeyOf(flag)];
    if (flag.kind == Flag::Kind::kSwitch) {
      value = code % 2 == 0 ? "1" : "0";
    } else if (flag.kind == Flag::Kind::kList && !value.empty()) {
      absl::StrAppend(&value, ",", optarg);
    } else {
      value = optarg;
      if (flag.kind == Flag::Kind::kPair && optind < count) value += " " + words[optind++];
    }
  }
  arguments.command.assign(words.begin() + optind, words.end());
  return arguments;
}

}  // namespace hvd::launcher
