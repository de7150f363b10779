#include "client/bootstrap/node_lists.h"

#include <algorithm>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace hvd {
namespace {

constexpr int kMaxDigits = 20;

std::string Before(absl::string_view text, const char* letters) {
  return std::string(text.substr(0, text.find_first_of(letters)));
}

}  // namespace

std::string FirstSlurmNode(absl::string_view list) {
  std::string name = Before(list, "[,");
  while (list.remove_prefix(Before(list, "[,").size()), absl::ConsumePrefix(&list, "[")) {
    name += Before(list, "-,]");
    list.remove_prefix(std::min(Before(list, "]").size() + 1, list.size()));
    name += Before(list, "[,");
  }
  return name;
}

std::string SecondOpenMpiNode(absl::string_view list) {
  const auto take = [&](const char* ends) {
    std::string text = Before(list, ends);
    list.remove_prefix(text.size());
    return text;
  };
  std::vector<std::string> names;
  do {
    const std::string prefix = take("[,@");
    if (!absl::ConsumePrefix(&list, "[")) {
      names.push_back(prefix);
      continue;
    }
    const std::vector<std::string> numbers = absl::StrSplit(take("]"), absl::ByAnyChar(":,"));
    absl::ConsumePrefix(&list, "]");
    const std::string suffix = take(",@");
    for (size_t i = 1; i < numbers.size(); ++i) {
      int width = 0;
      uint32_t first = 0;
      if (!absl::SimpleAtoi(numbers[0], &width) ||
          !absl::SimpleAtoi(Before(numbers[i], "-"), &first) || width < 0 || width > kMaxDigits) {
        return "";
      }
      for (int next = 0; next <= int{absl::StrContains(numbers[i], '-')}; ++next) {
        names.push_back(absl::StrFormat("%s%0*d%s", prefix, width, int64_t{first} + next, suffix));
      }
    }
  } while (names.size() < 2 && absl::ConsumePrefix(&list, ","));
  return names.size() < 2 ? "" : names[1];
}

}  // namespace hvd
