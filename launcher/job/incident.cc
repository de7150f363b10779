#include "launcher/job/incident.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace hvd::launcher {
namespace {

constexpr size_t kMaxCauses = 3;
constexpr size_t kMaxDetailLines = 40;

bool Blames(const std::string& message, int rank) {
  const std::string name = absl::StrCat("rank ", rank, " on host ");
  return absl::StartsWith(message, name) || absl::StrContains(message, ", because " + name);
}

}  // namespace

void Incident::AddCause(const std::string& cause) {
  if (std::ranges::find(causes_, cause) == causes_.end()) causes_.push_back(cause);
}

void Incident::AddFailure(const std::string& cause) {
  AddCause(cause);
  if (failure_.empty()) failure_ = cause;
}

void Incident::AddShutdown(const std::string& message) {
  if (shutdown_.empty()) shutdown_ = message;
}

void Incident::AddExit(int rank, const std::string& how, std::vector<std::string> last_lines) {
  exits_.push_back({rank, how, std::move(last_lines)});
  AddCause(how);
}

void Incident::AddCleanExit(int rank, const std::string& how, std::vector<std::string> last_lines) {
  clean_exits_.push_back({rank, how + " before the others were done", std::move(last_lines)});
}

void Incident::AddStopped(int rank, std::vector<std::string> last_lines) {
  stopped_.push_back({rank, "", std::move(last_lines)});
}

void Incident::AddDetails(const std::string& host, const std::string& details) {
  if (!details.empty()) details_[host] = details;
}

bool Incident::RankLeft() const {
  return !shutdown_.empty() &&
         std::ranges::none_of(returned_, [&](int rank) { return Blames(shutdown_, rank); });
}

bool Incident::WentFirst(int rank) const { return Blames(telling(), rank); }

bool Incident::WasTold(const Exit& exit) const {
  return std::ranges::any_of(exit.last_lines, [&](const std::string& line) {
    return absl::StrContains(line, "HorovodInternalError") ||
           (!telling().empty() && absl::StrContains(line, telling()));
  });
}

std::optional<Incident::Exit> Incident::FindLeaver() const {
  for (const Exit& exit : stopped_) {
    if (WentFirst(exit.rank)) return Exit{exit.rank, telling(), exit.last_lines};
  }
  for (const Exit& exit : clean_exits_) {
    if (WentFirst(exit.rank)) return exit;
  }
  return clean_exits_.empty() ? std::nullopt : std::optional(clean_exits_.front());
}

std::string Incident::Report() const {
  // A rank that was told of another's failure may well be the first to exit.
  auto culprit = std::ranges::find_if(exits_, [&](const Exit& it) { return WentFirst(it.rank); });
  if (culprit == exits_.end()) {
    culprit = std::ranges::find_if(exits_, [&](const Exit& it) { return !WasTold(it); });
  }
  // An agent's word on an exit is the start of the supervisor's. Only the culprit's is kept.
  const auto exit_in = [&](const std::string& cause) {
    return std::ranges::find_if(exits_,
                                [&](const Exit& it) { return absl::StartsWith(it.how, cause); });
  };
  const auto is_no_exit = [&](const std::string& cause) { return exit_in(cause) == exits_.end(); };
  if (culprit == exits_.end() && std::ranges::none_of(causes_, is_no_exit)) {
    if (const std::optional<Exit> leaver = FindLeaver()) {
      Incident early;
      early.AddExit(leaver->rank, leaver->how, leaver->last_lines);
      early.details_ = details_;
      return early.Report();
    }
    culprit = exits_.begin();
  }
  std::vector<std::string> causes;
  for (const std::string& cause : causes_) {
    if (is_no_exit(cause)) {
      causes.push_back(cause);
    } else if (exit_in(cause) == culprit && std::ranges::count(causes, culprit->how) == 0) {
      const bool came_first = RankLeft() && WentFirst(culprit->rank);
      causes.insert(came_first ? causes.begin() : causes.end(), culprit->how);
    }
  }

  std::string text = "the job failed";
  for (size_t i = 0; i < std::min(causes.size(), kMaxCauses); ++i) {
    absl::StrAppend(&text, i == 0 ? ": " : "\n  Then: ", causes[i]);
  }
  if (causes.size() > kMaxCauses) {
    absl::StrAppend(&text, "\n  (and ", causes.size() - kMaxCauses, " more)");
  }
  size_t lines = 0;
  for (const auto& [host, details] : details_) {
    if (lines < kMaxDetailLines) absl::StrAppend(&text, "\n  On host ", host, ":");
    for (const absl::string_view line : absl::StrSplit(details, '\n', absl::SkipWhitespace())) {
      if (lines++ < kMaxDetailLines) absl::StrAppend(&text, "\n    ", line);
    }
  }
  if (lines > kMaxDetailLines) {
    absl::StrAppend(&text, "\n    (and ", lines - kMaxDetailLines, " more lines)");
  }
  if (culprit != exits_.end() && !culprit->last_lines.empty()) {
    absl::StrAppend(&text, "\n  Last output of rank ", culprit->rank, ":");
    for (const std::string& line : culprit->last_lines) absl::StrAppend(&text, "\n    ", line);
  }
  return text;
}

}  // namespace hvd::launcher
