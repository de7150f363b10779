#include "daemon/ranks/histories.h"

#include <algorithm>
#include <array>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace hvd {
namespace {

constexpr size_t kNamesInHistory = 3;
// What the Python package sends beside the program's tensors, to check that the ranks agree.
constexpr std::array kBookkeeping = {".optimizer_notes@",     ".grad.order",
                                     ".parameters.summary",   ".sync_batch_norm.layer",
                                     ".elastic.host_updates", ".elastic.alive"};

// An optimizer adds "@" and eight digits to its gradients' names, and perhaps more after those.
std::string WithoutOptimizerTag(const std::string& name) {
  const size_t sign = name.rfind('@');
  const size_t end = std::min(name.find_first_not_of("0123456789abcdef", sign + 1), name.size());
  return sign != name.npos && end == sign + 9 ? name.substr(0, sign) : name;
}

std::string DescribeHistory(const std::vector<std::string>& recent) {
  if (recent.empty()) return "submitted no collective";
  std::vector<std::string> shown;
  for (auto name = recent.rbegin(); name != recent.rend() && shown.size() < kNamesInHistory;
       ++name) {
    const auto is_in_name = [&](const char* part) { return absl::StrContains(*name, part); };
    if (std::ranges::any_of(kBookkeeping, is_in_name)) continue;
    shown.insert(shown.begin(), WithoutOptimizerTag(*name));
  }
  return "last submitted " + (shown.empty() ? "hvd's own checks" : absl::StrJoin(shown, ", "));
}

}  // namespace

std::string DescribeHistories(const std::vector<RankSnapshot>& ranks) {
  using Group = std::pair<std::string, RankSet>;
  std::vector<Group> groups;
  for (const RankSnapshot& rank : ranks) {
    const std::string history = DescribeHistory(rank.recent);
    auto group = std::ranges::find(groups, history, &Group::first);
    if (group == groups.end()) group = groups.insert(group, {history, {}});
    group->second |= RankSet::Of(rank.rank);
  }
  std::string text;
  for (const auto& [history, members] : groups) {
    absl::StrAppend(&text, members.Describe(), " ", history, "\n");
  }
  return text;
}

}  // namespace hvd
