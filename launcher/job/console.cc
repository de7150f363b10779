#include "launcher/job/console.h"

#include <fcntl.h>
#include <poll.h>

#include <climits>
#include <filesystem>

#include "absl/strings/ascii.h"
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

const char* StreamName(bool is_stderr) { return is_stderr ? "stderr" : "stdout"; }

bool IsInterruptPending() {
  sigset_t pending;
  sigpending(&pending);
  return sigismember(&pending, SIGINT) || sigismember(&pending, SIGTERM);
}

}  // namespace

Console::Console(const Options& options) : options_(options) {}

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

void Console::Relay(int64_t worker, int rank, bool is_stderr, absl::string_view text) {
  Source& source = sources_[worker];
  Stream& stream = source.streams[is_stderr];
  const std::string prefix = absl::StrCat(
      options_.timestamps
          ? absl::FormatTime("%a %b %e %H:%M:%S %Y", absl::Now(), absl::LocalTimeZone())
          : "",
      "[", rank, "]<", StreamName(is_stderr), ">:");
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
    if (!absl::StripAsciiWhitespace(stream.line).empty()) {
      source.last_lines.push_back(stream.line.substr(0, kLastLineBytes));
      if (source.last_lines.size() > kLastLines) source.last_lines.pop_front();
    }
    stream.line.clear();
  }
  Print(is_stderr, lines);
  if (!options_.output_folder.empty()) Copy(rank, is_stderr, lines);
}

void Console::Flush(int64_t worker, int rank) {
  for (const bool is_stderr : {false, true}) {
    Relay(worker, rank, is_stderr, sources_[worker].streams[is_stderr].line.empty() ? "" : "\n");
  }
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

// A slow reader slows the ranks, but must not keep hvdrun from its signals.
void Console::Print(bool is_stderr, absl::string_view text) {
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
  Print(!is_stderr, absl::StrCat("hvdrun: ", SystemError(what, error).message(),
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
