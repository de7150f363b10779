#include "launcher/options/flags.h"

#include <getopt.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <deque>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace hvd::launcher {
namespace {

// What getopt returns for a name: beyond all characters, two codes for each flag, on and off.
constexpr int kFirstCode = 256;

// Throws as yaml-cpp does. False if no flag has the key.
bool ApplyKey(const std::string& key, const YAML::Node& value, Arguments& config) {
  if (key == "controller") {
    const std::string name = absl::AsciiStrToLower(value.as<std::string>());
    if (name != "gloo" && name != "mpi") throw YAML::Exception(value.Mark(), "not gloo or mpi");
    config.values.erase("mpi");
    config.values[name] = "1";
    return true;
  }
  const auto flags = AllFlags();
  const auto flag = std::ranges::find(flags, key, &Flag::config_key);
  if (flag == flags.end()) return false;
  const bool is_switch = flag->kind == Flag::Kind::kSwitch;
  auto text = value.as<std::string>();
  if (is_switch && text != "0" && text != "1") text = value.as<bool>() ? "1" : "0";
  config.values[KeyOf(*flag)] = text;  // Of a repeated key the last holds, as in PyYAML.
  return true;
}

using Entries = std::vector<std::pair<std::string, YAML::Node>>;

// yaml-cpp leaves merge keys to its caller. What they bring comes first, so that a map's own wins.
Entries EntriesOf(const YAML::Node& map, int depth = 0) {
  constexpr int kMaxDepth = 4;
  Entries merged;
  Entries own;
  for (const auto& entry : map) {
    if (auto key = entry.first.as<std::string>(); key != "<<") {
      own.emplace_back(std::move(key), entry.second);
    } else if (entry.second.IsMap() && depth < kMaxDepth) {
      for (const auto& it : EntriesOf(entry.second, depth + 1)) merged.push_back(it);
    } else {
      throw YAML::Exception(entry.first.Mark(), "<< takes one map, nested at most 4 deep");
    }
  }
  for (const auto& it : own) merged.push_back(it);
  return merged;
}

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

absl::StatusOr<std::vector<std::string>> ApplyConfig(const std::string& yaml,
                                                     Arguments& arguments) {
  std::vector<std::string> unknown;
  std::string key;
  Arguments config;
  try {
    const YAML::Node root = YAML::Load(yaml);
    if (!root.IsMap() && !root.IsNull()) return absl::InvalidArgumentError("it is not a YAML map");
    const auto apply = [&](const std::string& name, const YAML::Node& value) {
      key = name;
      if (!value.IsNull() && !ApplyKey(key, value, config)) unknown.push_back(key);
    };
    for (const auto& [name, section] : EntriesOf(root)) {
      if (!section.IsMap()) {
        apply(name, section);
        continue;
      }
      for (const auto& [inner, value] : EntriesOf(section)) {
        apply(absl::StrCat(name, ".", inner), value);
      }
    }
  } catch (const YAML::Exception& error) {
    return absl::InvalidArgumentError(
        absl::StrCat("line ", error.mark.line + 1, ": ", key, key.empty() ? "" : ": ", error.msg));
  }
  if (arguments.values.contains("gloo")) config.values.erase("mpi");
  arguments.values.merge(config.values);
  return unknown;
}

}  // namespace hvd::launcher
