#include "launcher/job/console.h"

#include <fcntl.h>
#include <poll.h>

#include <algorithm>
#include <climits>
#include <filesystem>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "launcher/system/child.h"

namespace hvd::launcher {
namespace {

constexpr size_t kMaxLineBytes = 1 << 20;
constexpr size_t kLastLines = 12;
constexpr size_t kLastLineBytes = 400;
constexpr int kPatienceMs = 1000;
constexpr int kFewestColumns = 20;

const char* StreamName(bool is_stderr) { return is_stderr ? "stderr" : "stdout"; }

bool IsInterruptPending() {
  sigset_t pending;
  sigpending(&pending);
  return sigismember(&pending, SIGINT) || sigismember(&pending, SIGTERM);
}

}  // namespace

Console::Console(const Options& options)
    : options_(options), screen_(options.terminals ? Screen::Find() : std::nullopt) {}

Console::~Console() {
  if (lost_bytes_[0] > 0) Say(absl::StrCat(lost_bytes_[0], " bytes of stdout were lost"));
}

absl::Status Console::MakeOutputFolder() const {
  std::error_code error;
  if (!options_.output_folder.empty()) {
    std::filesystem::create_directories(options_.output_folder, error);
  }
  return error ? SystemError("can't make " + options_.output_folder, error.value())
               : absl::OkStatus();
}

wire::Order::Start Console::Terminals() const {
  wire::Order::Start start;
  if (!screen_) return start;
  start.set_stdout_is_terminal(screen_->Shows(false));
  start.set_stderr_is_terminal(screen_->Shows(true));
  wire::WindowSize& window = *start.mutable_window() = screen_->Size();
  const int prefix = static_cast<int>(Prefix(options_.size - 1, true).size());
  window.set_columns(std::max(window.columns() - prefix, kFewestColumns));
  return start;
}

bool Console::IsShown(int64_t worker, int rank) const {
  const auto has_rank = [&](auto range) { return range.first <= rank && rank <= range.second; };
  return options_.shown_ranks.empty() || holder_ == worker ||
         std::ranges::any_of(options_.shown_ranks, has_rank);
}

std::string Console::Prefix(int rank, bool is_stderr) const {
  const std::string time =
      options_.timestamps
          ? absl::FormatTime("%a %b %e %H:%M:%S %Y", absl::Now(), absl::LocalTimeZone())
          : "";
  if (!options_.prefixes) return time.empty() ? "" : time + " ";
  return absl::StrCat(time, "[", rank, "]<", StreamName(is_stderr), ">:");
}

void Console::Relay(int64_t worker, int rank, bool is_stderr, absl::string_view text) {
  if (!OnScreen(is_stderr)) return RelayLines(worker, rank, is_stderr, text);
  RelayToScreen(worker, rank, is_stderr, sources_[worker].streams[is_stderr].pane.Write(text));
}

void Console::RelayLines(int64_t worker, int rank, bool is_stderr, absl::string_view text) {
  Stream& stream = sources_[worker].streams[is_stderr];
  const std::string prefix = Prefix(rank, is_stderr);
  std::string lines;
  for (const char letter : text) {
    const bool after_return = std::exchange(stream.after_return, letter == '\r');
    if (letter == '\n' && after_return) {
      lines += letter;
      continue;
    }
    const bool ends = letter == '\n' || letter == '\r';
    if (!ends) stream.line += letter;
    if (!ends && stream.line.size() < kMaxLineBytes) continue;
    absl::StrAppend(&lines, prefix, stream.line, letter == '\r' ? "\r" : "\n");
    Remember(worker, stream.line);
    stream.line.clear();
  }
  if (!options_.output_folder.empty()) Copy(rank, is_stderr, lines);
  if (!IsShown(worker, rank)) return;
  const StreamId id(worker, is_stderr);
  const bool prompts = holder_ == worker && !stream.line.empty();
  if (prompts) lines += prefix + stream.line;
  if (lines.empty()) return;
  const bool goes_on = prompt_ == id;
  if (goes_on) prompt_.reset();
  Print(is_stderr, absl::string_view(lines).substr(goes_on ? prefix.size() + prompt_bytes_ : 0));
  if (!prompts) return;
  prompt_ = id;
  prompt_bytes_ = stream.line.size();
}

void Console::RelayToScreen(int64_t worker, int rank, bool is_stderr,
                            const std::vector<Pane::Line>& lines) {
  const std::string prefix = Prefix(rank, is_stderr);
  std::string styled;
  std::string plain;
  for (const Pane::Line& line : lines) {
    absl::StrAppend(&styled, prefix, line.styled, "\n");
    absl::StrAppend(&plain, prefix, line.plain, "\n");
    Remember(worker, line.plain);
  }
  if (!options_.output_folder.empty()) Copy(rank, is_stderr, plain);
  const bool had_rows = live_rows_.erase({worker, is_stderr}) > 0;
  if (!IsShown(worker, rank)) return had_rows ? Print(is_stderr, "") : void();
  for (const std::string& row : sources_[worker].streams[is_stderr].pane.LiveRows()) {
    live_rows_[{worker, is_stderr}].push_back(prefix + row);
  }
  Print(is_stderr, styled);
}

void Console::Remember(int64_t worker, const std::string& line) {
  if (absl::StripAsciiWhitespace(line).empty()) return;
  std::deque<std::string>& last_lines = sources_[worker].last_lines;
  last_lines.push_back(line.substr(0, kLastLineBytes));
  if (last_lines.size() > kLastLines) last_lines.pop_front();
}

void Console::Flush(int64_t worker, int rank) {
  for (const bool is_stderr : {false, true}) {
    Stream& stream = sources_[worker].streams[is_stderr];
    OnScreen(is_stderr) ? RelayToScreen(worker, rank, is_stderr, stream.pane.Finish())
                        : RelayLines(worker, rank, is_stderr, stream.line.empty() ? "" : "\n");
  }
}

void Console::Echo(int64_t worker, int rank, absl::string_view text) {
  if (!isatty(STDIN_FILENO) || !absl::EndsWith(text, "\n")) return;
  if (screen_) screen_->NoteEnter();
  if (OnScreen(false)) return Relay(worker, rank, false, text);
  if (screen_) return Print(true, "");
  if (!prompt_ || !isatty(prompt_->second ? STDERR_FILENO : STDOUT_FILENO)) return;
  sources_[prompt_->first].streams[prompt_->second].line.clear();
  prompt_.reset();
}

std::vector<std::string> Console::LastLines(int64_t worker) const {
  const auto found = sources_.find(worker);
  if (found == sources_.end()) return {};
  return {found->second.last_lines.begin(), found->second.last_lines.end()};
}

void Console::Say(absl::string_view message) {
  Print(true, absl::StrCat("hvdrun: ", message, "\n"));
}

void Console::Trace(absl::string_view message) {
  if (options_.verbose) Say(message);
}

void Console::Print(bool is_stderr, absl::string_view text) {
  // The prompt is printed again, whole, when its line goes on.
  if (prompt_ && !text.empty()) Write(std::exchange(prompt_, std::nullopt)->second, "\n");
  if (!OnScreen(is_stderr)) return Write(is_stderr, text);
  std::vector<std::string> live;
  for (const bool last : {false, true}) {  // The cursor belongs behind a prompt.
    for (const auto& [id, rows] : live_rows_) {
      const bool may_prompt = holder_ == id.first && !id.second;
      if (may_prompt == last) live.insert(live.end(), rows.begin(), rows.end());
    }
  }
  Write(is_stderr, screen_->Update(text, std::move(live)));
}

// A slow reader slows the ranks, but must not keep hvdrun from its signals.
void Console::Write(bool is_stderr, absl::string_view text) {
  pollfd room{.fd = is_stderr ? STDERR_FILENO : STDOUT_FILENO, .events = POLLOUT};
  while (!text.empty() && !closed_[is_stderr]) {
    if (poll(&room, 1, kPatienceMs) == 0) {
      closed_[is_stderr] = hurried_ || IsInterruptPending();
      continue;
    }
    const ssize_t length = write(room.fd, text.data(), std::min<size_t>(text.size(), PIPE_BUF));
    if (length >= 0) {
      text.remove_prefix(length);
    } else if (errno != EAGAIN && errno != EINTR) {
      closed_[is_stderr] = errno == EPIPE;
      if (!closed_[is_stderr]) NoteLoss(is_stderr, text.size(), errno);
      return;
    }
  }
}

// A full disk is no reason to stop training, so each later write is tried again.
void Console::NoteLoss(bool is_stderr, size_t bytes, int error) {
  const bool is_first = lost_bytes_[is_stderr] == 0;
  lost_bytes_[is_stderr] += bytes;
  if (!is_first) return;
  const std::string what = absl::StrCat("can't write to ", StreamName(is_stderr));
  // The other stream may be on another disk.
  Write(!is_stderr, absl::StrCat("hvdrun: ", SystemError(what, error).message(),
                                 "; the job goes on, and this output is lost\n"));
}

// Opens the file each time, because a large job has more files than may be open at once.
void Console::Copy(int rank, bool is_stderr, absl::string_view text) {
  const auto [works, is_new] = copies_.try_emplace({rank, is_stderr}, true);
  if (!works->second || (!is_new && text.empty())) return;
  const int width = static_cast<int>(absl::StrCat(options_.size - 1).size());
  const std::string folder = absl::StrFormat("%s/rank.%0*d", options_.output_folder, width, rank);
  const std::string path = absl::StrCat(folder, "/", StreamName(is_stderr));
  std::error_code ignored;
  if (is_new) std::filesystem::create_directories(folder, ignored);
  const Fd file(
      open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC | (is_new ? O_TRUNC : O_APPEND), 0666));
  works->second = file.valid() && WriteAll(file.get(), text);
  if (!works->second) Say(SystemError("can't write " + path).message());
}

}  // namespace hvd::launcher
