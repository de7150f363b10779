#include "launcher/job/incident.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace hvd::launcher {
namespace {

constexpr size_t kMaxCauses = 3;
constexpr size_t kMaxDetailLines = 40;

}  // namespace

void Incident::AddCause(const Failure& cause) {
  const auto same = [&](const Failure& known) {
    return known.kind == cause.kind && known.suspects == cause.suspects &&
           known.details == cause.details;
  };
  if (std::ranges::none_of(causes_, same)) causes_.push_back(cause);
}

void Incident::AddFailure(const Failure& cause) {
  AddCause(cause);
  if (!failure_) failure_ = cause;
}

void Incident::AddDeparture(const Failure& departure) {
  if (!departure_) departure_ = departure;
}

void Incident::AddExit(Exit exit) {
  causes_.push_back(exit.how);
  exit_of_worker_[exit.worker()] = exits_.size();
  exits_.push_back(std::move(exit));
}

void Incident::AddDetails(const std::string& host, const std::string& details) {
  if (!details.empty()) details_[host] = details;
}

bool Incident::RankLeft() const {
  return departure_ &&
         std::ranges::none_of(returned_, [&](int64_t it) { return departure_->Blames(it); });
}

bool Incident::WentFirst(const Exit& exit) const {
  const std::optional<Failure>& cause = ending();
  return cause && cause->Blames(exit.worker());
}

bool Incident::IsConsequence(const Exit& exit) const {
  // A failure reaches every member, even one whose agent has died and so can't say that it did.
  return (failure_ && exit.member) || told_.contains(exit.worker());
}

// An agent and a supervisor may both report the end of one process.
const Incident::Exit* Incident::ExitIn(const Failure& cause) const {
  if (!cause.IsEndOfProcess()) return nullptr;
  const auto found = exit_of_worker_.find(cause.suspects.front().worker);
  return found == exit_of_worker_.end() ? nullptr : &exits_[found->second];
}

std::optional<Incident::Exit> Incident::FindLeaver() const {
  const auto went_first = [&](const Exit& exit) { return WentFirst(exit); };
  if (const auto slow = std::ranges::find_if(stopped_, went_first); slow != stopped_.end()) {
    return Exit{ending().value_or(slow->how), slow->last_lines};
  }
  if (clean_exits_.empty()) return std::nullopt;
  const auto first = std::ranges::find_if(clean_exits_, went_first);
  Exit leaver = first == clean_exits_.end() ? clean_exits_.front() : *first;
  leaver.how.kind = Failure::Kind::kRankEndedEarly;
  return leaver;
}

Incident::Conclusion Incident::Conclude() const {
  // A rank that was told of another's failure may well be the first to exit.
  auto found = std::ranges::find_if(exits_, [&](const Exit& it) { return WentFirst(it); });
  if (found == exits_.end()) {
    found = std::ranges::find_if(exits_, [&](const Exit& it) { return !IsConsequence(it); });
  }
  const auto is_exit = [&](const Failure& cause) { return ExitIn(cause) != nullptr; };
  if (found == exits_.end() && std::ranges::all_of(causes_, is_exit)) {
    if (const std::optional<Exit> leaver = FindLeaver()) return {{leaver->how}, leaver};
    found = exits_.begin();
  }
  // Exits that nothing explains are the cause after all, as when a rank does not survive a reset
  // and leaves the job with too few workers.
  const auto explains = [&](const Failure& cause) {
    return !is_exit(cause) && cause.kind != Failure::Kind::kJobNotViable;
  };
  if (found == exits_.end() && !exits_.empty() && !ending() && is_exit(causes_.front()) &&
      std::ranges::none_of(causes_, explains)) {
    found = exits_.begin();
  }
  const Exit* culprit = found == exits_.end() ? nullptr : &*found;

  // Of all the exits, only the culprit's is a cause.
  Conclusion conclusion;
  std::vector<Failure>& causes = conclusion.causes;
  for (const Failure& cause : causes_) {
    const Exit* exit = ExitIn(cause);
    if (exit == nullptr) {
      causes.push_back(cause);
    } else if (exit == culprit && !conclusion.culprit) {
      conclusion.culprit = *exit;
      const bool came_first = RankLeft() && WentFirst(*exit);
      causes.insert(came_first ? causes.begin() : causes.end(), exit->how);
    }
  }
  return conclusion;
}

std::string Incident::Report() const {
  const auto [causes, culprit] = Conclude();
  std::string text;
  for (size_t i = 0; i < std::min(causes.size(), kMaxCauses); ++i) {
    absl::StrAppend(&text, i == 0 ? "" : "\n  Then: ", Describe(causes[i]));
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
  if (culprit && !culprit->last_lines.empty()) {
    absl::StrAppend(&text, "\n  Last output of rank ", culprit->how.suspects.front().rank, ":");
    for (const std::string& line : culprit->last_lines) absl::StrAppend(&text, "\n    ", line);
  }
  return text;
}

}  // namespace hvd::launcher
