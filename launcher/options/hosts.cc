#include "launcher/options/hosts.h"

#include <arpa/inet.h>

#include <algorithm>
#include <map>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "launcher/system/environment.h"
#include "platform/status_macros.h"

namespace hvd::launcher {
namespace {

using Words = std::vector<absl::string_view>;

absl::Status Bad(absl::string_view text, absl::string_view complaint) {
  return absl::InvalidArgumentError(
      absl::StrCat("'", absl::CHexEscape(text.substr(0, 80)), "' ", complaint));
}

absl::StatusOr<int> ParseCount(absl::string_view text) {
  int count = 0;
  if (absl::SimpleAtoi(text, &count) && count >= 0 && count <= kMaxRanks) return count;
  return Bad(text, absl::StrCat("is not a number from 0 to ", kMaxRanks));
}

bool IsIpv6(absl::string_view text) {
  in6_addr address{};
  text.remove_prefix(text.rfind('@') + 1);  // Drops "user@".
  return inet_pton(AF_INET6, std::string(text.substr(0, text.find('%'))).c_str(), &address) == 1;
}

// ssh would take a name with a leading dash for an option.
bool IsName(absl::string_view text) {
  return !text.empty() && text[0] != '-' && std::ranges::all_of(text, [](char letter) {
    return absl::ascii_isalnum(letter) || absl::StrContains("._-@%:", letter);
  }) && (!absl::StrContains(text, ':') || IsIpv6(text));
}

// Splits at the commas that are outside brackets.
Words SplitEntries(absl::string_view text) {
  Words entries;
  bool in_brackets = false;
  for (size_t start = 0, i = 0; i <= text.size(); ++i) {
    if (i == text.size() || (text[i] == ',' && !in_brackets)) {
      const absl::string_view entry = absl::StripAsciiWhitespace(text.substr(start, i - start));
      if (!entry.empty()) entries.push_back(entry);
      start = i + 1;
    } else if (text[i] == '[' || text[i] == ']') {
      in_brackets = text[i] == '[';
    }
  }
  return entries;
}

// Adds the hosts of a name in Slurm's notation, such as "rack[1-2]n[08-10,15]".
absl::Status Expand(const std::string& done, absl::string_view rest, int slots, HostList& hosts) {
  constexpr size_t kMaxNameBytes = 1024;  // Also bounds the recursion, which lengthens the name.
  const size_t open = rest.find('[');
  if (done.size() + std::min(open, rest.size()) > kMaxNameBytes) {
    return Bad(absl::StrCat(done, rest), "is too long for a host's name");
  }
  if (open == rest.npos) {
    const std::string name = absl::StrCat(done, rest);
    if (!IsName(name)) return Bad(name, "is not a host's name or address");
    if (hosts.size() >= kMaxRanks) return Bad(name, "is one host too many");
    hosts.push_back({name, slots});
    return absl::OkStatus();
  }
  const size_t close = rest.find(']', open);
  if (close == rest.npos) return Bad(rest, "lacks a ']'");
  for (const absl::string_view range :
       absl::StrSplit(rest.substr(open + 1, close - open - 1), ',')) {
    const Words ends = absl::StrSplit(range, absl::MaxSplits('-', 1));
    uint32_t first = 0;
    uint32_t last = 0;
    if (!absl::SimpleAtoi(ends.front(), &first) || !absl::SimpleAtoi(ends.back(), &last) ||
        first > last) {
      return Bad(range, "is not a range");
    }
    for (int64_t number = first; number <= last; ++number) {
      const std::string next = absl::StrFormat("%s%s%0*d", done, rest.substr(0, open),
                                               static_cast<int>(ends.front().size()), number);
      HVD_RETURN_IF_ERROR(Expand(next, rest.substr(close + 1), slots, hosts));
    }
  }
  return absl::OkStatus();
}

absl::Status AddEntry(absl::string_view entry, int default_slots, HostList& hosts) {
  const std::string spaced = absl::StrReplaceAll(entry, {{"=", " "}});
  const Words words = absl::StrSplit(spaced, absl::ByAnyChar(" \t"), absl::SkipEmpty());
  // "host,4" and "host, slots=4" leave an entry with no host after the comma. "101:4" is allowed,
  // since 101 may be an alias in ssh's config.
  if (words.empty() || std::ranges::all_of(entry, absl::ascii_isdigit) ||
      absl::StripLeadingAsciiWhitespace(entry.substr(words[0].size())).substr(0, 1) == "=") {
    return Bad(entry, "names no host; write 'host slots=N', with no comma");
  }
  absl::string_view name = words[0];
  Words counts;
  std::optional<absl::string_view> maximum;
  if (const size_t colon = name.rfind(':'); colon != name.npos && name.back() != ']') {
    if (!IsIpv6(name)) {
      if (colon + 1 < name.size() || words.size() == 1) counts.push_back(name.substr(colon + 1));
      name = name.substr(0, colon);
    } else if (words.size() == 1 && IsIpv6(name.substr(0, colon)) &&
               ParseCount(name.substr(colon + 1)).ok()) {
      return Bad(name, "could be an address with or without slots; write [address]:slots");
    }
  }
  const std::string bare = absl::StrReplaceAll(name, {{"[", ""}, {"]", ""}});
  if (absl::EndsWith(name, "]") && IsIpv6(bare)) {
    name = bare;
  } else if (absl::StartsWith(name, "[")) {
    return Bad(name, "is neither an IPv6 address nor a name with a range, such as n[1-4]");
  }
  for (size_t i = 1; i < words.size(); ++i) {
    const std::string key = absl::StrReplaceAll(absl::AsciiStrToLower(words[i]), {{"-", "_"}});
    if ((key == "slots" || key == "cpu") && i + 1 < words.size()) {
      counts.push_back(words[++i]);
    } else if (key == "max_slots" && i + 1 < words.size()) {
      maximum = words[++i];
    } else if (ParseCount(words[i]).ok()) {
      counts.push_back(words[i]);
    } else {
      return Bad(entry, "is not of the form 'host', 'host:N' or 'host slots=N'");
    }
  }
  if (counts.size() > 1) return Bad(entry, "gives the slots twice");
  if (counts.empty() && !maximum) return Expand("", name, default_slots, hosts);
  HVD_ASSIGN_OR_RETURN(const int slots, ParseCount(counts.empty() ? *maximum : counts[0]));
  return Expand("", name, slots, hosts);
}

// Grid Engine writes "host 4 queue@host processors".
absl::string_view WithoutQueue(absl::string_view line) {
  const Words words = absl::StrSplit(line, absl::ByAnyChar(" \t"), absl::SkipEmpty());
  const bool has_queue = words.size() == 4 && ParseCount(words[1]).ok() &&
                         absl::StrContains(words[2], '@') && !absl::StrContains(words[2], ',');
  return has_queue ? line.substr(0, words[2].data() - line.data()) : line;
}

HostList Merge(const HostList& entries, bool add_repeats) {
  HostList hosts;
  std::map<std::string, size_t> places;
  for (const HostSlots& entry : entries) {
    const auto [place, is_new] = places.try_emplace(entry.name, hosts.size());
    if (is_new) hosts.push_back({entry.name, 0});
    int& slots = hosts[place->second].slots;
    slots = add_repeats ? std::min(slots + entry.slots, kMaxRanks) : std::max(slots, entry.slots);
  }
  std::erase_if(hosts, [](const HostSlots& host) { return host.slots == 0; });
  return hosts;
}

// `tasks` is like "2(x3),1".
absl::StatusOr<HostList> SlurmHosts(absl::string_view nodes, absl::string_view tasks) {
  HostList hosts;
  for (const absl::string_view name : SplitEntries(nodes)) {
    HVD_RETURN_IF_ERROR(Expand("", name, 1, hosts));
  }
  size_t next = 0;
  for (const absl::string_view run : absl::StrSplit(tasks, ',', absl::SkipEmpty())) {
    const Words parts = absl::StrSplit(absl::StripSuffix(run, ")"), "(x");
    HVD_ASSIGN_OR_RETURN(const int slots, ParseCount(parts[0]));
    HVD_ASSIGN_OR_RETURN(int repeats, ParseCount(parts.size() > 1 ? parts[1] : "1"));
    for (; repeats > 0 && next < hosts.size(); --repeats) hosts[next++].slots = slots;
  }
  return Merge(hosts, true);
}

// Like "a 2 b 4".
absl::StatusOr<HostList> LsfHosts(absl::string_view text) {
  const Words words = absl::StrSplit(text, ' ', absl::SkipEmpty());
  std::string lines;
  for (size_t i = 0; i < words.size(); ++i) absl::StrAppend(&lines, words[i], i % 2 ? "\n" : " ");
  return ParseHosts(lines);
}

}  // namespace

int64_t CountSlots(const HostList& hosts) {
  int64_t slots = 0;
  for (const HostSlots& host : hosts) slots += host.slots;
  return slots;
}

absl::StatusOr<HostList> ParseHosts(absl::string_view text, int default_slots, bool add_repeats) {
  const std::string plain = absl::StrReplaceAll(
      text, {{"\xEF\xBB\xBF", ""}, {"\xC2\xA0", " "}, {"\r\n", "\n"}, {"\r", "\n"}});
  HostList entries;
  int number = 0;
  for (const absl::string_view line : absl::StrSplit(plain, '\n')) {
    ++number;
    for (const absl::string_view entry :
         SplitEntries(WithoutQueue(line.substr(0, line.find('#'))))) {
      if (const absl::Status added = AddEntry(entry, default_slots, entries); !added.ok()) {
        const std::string where =
            absl::StrContains(plain, '\n') ? absl::StrCat("line ", number, ": ") : "";
        return absl::InvalidArgumentError(absl::StrCat(where, added.message()));
      }
    }
  }
  return Merge(entries, add_repeats);
}

absl::StatusOr<HostList> AllocatedHosts(const Variables& environment) {
  const std::string nodes = Lookup(environment, "SLURM_JOB_NODELIST");
  if (nodes.empty()) return LsfHosts(Lookup(environment, "LSB_MCPU_HOSTS"));
  return SlurmHosts(nodes, Lookup(environment, "SLURM_TASKS_PER_NODE"));
}

}  // namespace hvd::launcher
