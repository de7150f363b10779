#include "launcher/options/config_file.h"

#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "platform/status_macros.h"

namespace hvd::launcher {
namespace {

constexpr char kSpaceHint[] = "write 'key: value', with a space after the colon";

struct ConfigEntry {
  std::string key;  // Such as "params.cache_capacity".
  int line = 0;
  YAML::Node value;
};

// By the key of the flag that an entry stands for.
struct ConfigValue {
  ConfigEntry entry;
  std::string text;
};
using ConfigValues = std::map<std::string, ConfigValue>;

absl::Status BadEntry(const ConfigEntry& entry, const auto&... complaint) {
  return absl::InvalidArgumentError(
      absl::StrCat("line ", entry.line, ": ", entry.key, " ", complaint...));
}

// yaml-cpp leaves merge keys (<<) to its caller. Merged entries come first, so that the map's own
// override them.
absl::StatusOr<std::vector<ConfigEntry>> EntriesOf(const YAML::Node& map, const std::string& prefix,
                                                   int depth = 0) {
  constexpr int kMaxDepth = 4;
  std::vector<ConfigEntry> merged;
  std::vector<ConfigEntry> own;
  for (const auto& pair : map) {
    const ConfigEntry entry{prefix + pair.first.Scalar(), pair.first.Mark().line + 1, pair.second};
    if (pair.first.Scalar() != "<<") {
      own.push_back(entry);
      continue;
    }
    if (!entry.value.IsMap() || depth == kMaxDepth) {
      return BadEntry(entry, "takes one map, nested at most ", kMaxDepth, " deep");
    }
    HVD_ASSIGN_OR_RETURN(const auto inner, EntriesOf(entry.value, prefix, depth + 1));
    for (const ConfigEntry& it : inner) merged.push_back(it);
  }
  for (const ConfigEntry& it : own) merged.push_back(it);
  return merged;
}

bool IsSection(const std::string& key) {
  return std::ranges::any_of(
      AllFlags(), [&](const Flag& flag) { return absl::StartsWith(flag.config_key, key + "."); });
}

const Flag* FlagFor(absl::string_view key) {
  const auto flags = AllFlags();
  const auto flag = std::ranges::find(flags, key, &Flag::config_key);
  return key.empty() || flag == flags.end() ? nullptr : &*flag;
}

absl::Status ReadEntry(const ConfigEntry& entry, ConfigValues& values,
                       std::vector<std::string>& unknown) {
  // In "{key:300}", YAML sees one key that has no value.
  const std::string stem = entry.key.substr(0, entry.key.find_first_of(":= "));
  if (stem != entry.key && FlagFor(stem)) return BadEntry(entry, "is not a key; ", kSpaceHint);
  if (entry.value.IsNull()) return absl::OkStatus();
  std::string text = entry.value.Scalar();
  if (IsSection(entry.key)) {
    // Under "section:", YAML takes the lines "key:300" for the section's own text.
    return BadEntry(entry, "must hold keys, not ",
                    entry.value.IsScalar() ? "'" + text + "'" : "a list", "; ", kSpaceHint);
  }
  if (entry.key == "controller") {
    absl::AsciiStrToLower(&text);
    if (text != "gloo" && text != "mpi") return BadEntry(entry, "must be gloo or mpi");
    values.erase(entry.key);
    values.emplace(entry.key, ConfigValue{entry, text});
    return absl::OkStatus();
  }
  const Flag* flag = FlagFor(entry.key);
  if (!flag) {
    unknown.push_back(entry.key);
    return absl::OkStatus();
  }
  if (!entry.value.IsScalar()) return BadEntry(entry, "must be a single value");
  if (flag->kind == Flag::Kind::kSwitch && text != "0" && text != "1") {
    bool on = false;
    if (!YAML::convert<bool>::decode(entry.value, on)) {
      return BadEntry(entry, "must be true or false, not '", text, "'");
    }
    text = on ? "1" : "0";
  }
  // Of a repeated key the last holds, as in PyYAML. To assign a Node would change the document.
  values.erase(KeyOf(*flag));
  values.emplace(KeyOf(*flag), ConfigValue{entry, text});
  return absl::OkStatus();
}

absl::StatusOr<ConfigValues> ReadDocument(const YAML::Node& root,
                                          std::vector<std::string>& unknown) {
  if (!root.IsMap() && !root.IsNull()) {
    return absl::InvalidArgumentError(
        absl::StrCat("line ", root.Mark().line + 1, ": this is not a YAML map; ", kSpaceHint));
  }
  ConfigValues values;
  HVD_ASSIGN_OR_RETURN(const auto sections, EntriesOf(root, ""));
  for (const ConfigEntry& section : sections) {
    if (!section.value.IsMap()) {
      HVD_RETURN_IF_ERROR(ReadEntry(section, values, unknown));
      continue;
    }
    HVD_ASSIGN_OR_RETURN(const auto entries, EntriesOf(section.value, section.key + "."));
    for (const ConfigEntry& entry : entries) HVD_RETURN_IF_ERROR(ReadEntry(entry, values, unknown));
  }
  return values;
}

absl::StatusOr<std::vector<YAML::Node>> LoadDocuments(const std::string& yaml) {
  try {
    return YAML::LoadAll(yaml);
  } catch (const YAML::Exception& error) {
    const std::vector<absl::string_view> lines = absl::StrSplit(yaml, '\n');
    const size_t at = std::min<size_t>(error.mark.line, lines.size() - 1);
    // Escaped, since the cause is often a tab or another character that can't be seen.
    return absl::InvalidArgumentError(absl::StrCat(
        "line ", at + 1, ": ", error.msg, " at or before '",
        absl::CHexEscape(lines[at].substr(0, 80)), "'; indent with spaces, and ", kSpaceHint));
  }
}

}  // namespace

absl::StatusOr<std::vector<std::string>> ApplyConfig(const std::string& yaml,
                                                     Arguments& arguments) {
  std::vector<std::string> unknown;
  ConfigValues all;
  HVD_ASSIGN_OR_RETURN(const auto documents, LoadDocuments(yaml));
  for (const YAML::Node& document : documents) {
    HVD_ASSIGN_OR_RETURN(const ConfigValues values, ReadDocument(document, unknown));
    for (const auto& [key, value] : values) {
      const ConfigValue& first = all.try_emplace(key, value).first->second;
      if (first.text == value.text) continue;
      return BadEntry(value.entry, "is '", value.text, "', but an earlier YAML document has '",
                      first.text, "' on line ", first.entry.line, "; keep one");
    }
  }
  for (const auto& [key, value] : all) {
    if (key == "controller") {
      if (!arguments.values.contains("gloo")) arguments.values[value.text] = "1";
    } else if (arguments.values.try_emplace(key, value.text).second) {
      const absl::Status status = CheckValue(*FlagFor(value.entry.key), value.text).status();
      if (!status.ok()) return BadEntry(value.entry, status.message());
    }
  }
  return unknown;
}

}  // namespace hvd::launcher
