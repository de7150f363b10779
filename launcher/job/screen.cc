#include "launcher/job/screen.h"

#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "platform/settings.h"

namespace hvd::launcher {
namespace {

bool IsOurTerminal(int fd) { return tcgetpgrp(fd) == getpgrp(); }

bool HasReader(int fd) {
  struct stat file {};
  return fstat(fd, &file) == 0 && (S_ISFIFO(file.st_mode) || S_ISSOCK(file.st_mode));
}

}  // namespace

std::optional<Screen> Screen::Find() {
  const Screen screen(IsOurTerminal(STDOUT_FILENO), IsOurTerminal(STDERR_FILENO));
  const bool usable = (screen.shows_stdout_ || screen.shows_stderr_) && Setting("TERM") != "dumb" &&
                      !HasReader(STDOUT_FILENO) && !HasReader(STDERR_FILENO);
  return usable ? std::optional(screen) : std::nullopt;
}

wire::WindowSize Screen::Size() const {
  winsize size{};
  ioctl(shows_stderr_ ? STDERR_FILENO : STDOUT_FILENO, TIOCGWINSZ, &size);
  wire::WindowSize window;
  window.set_rows(size.ws_row > 0 ? size.ws_row : 24);
  window.set_columns(size.ws_col > 0 ? size.ws_col : 80);
  return window;
}

std::string Screen::Update(absl::string_view lines, std::vector<std::string> live) {
  // After Ctrl-Z and `bg`, the rows above the cursor are the shell's.
  if (!IsOurTerminal(shows_stderr_ ? STDERR_FILENO : STDOUT_FILENO)) {
    drawn_ = 0;
    return std::string(lines);
  }
  // The cursor can't go back to rows that have scrolled away.
  if (const size_t room = std::max(Size().rows() - 2, 3); live.size() > room) {
    const size_t hidden = live.size() - room + 1;
    live.erase(live.begin() + static_cast<ptrdiff_t>(room) - 1, live.end() - 1);
    live[room - 2] = absl::StrCat("(and ", hidden, " more rows; see --show-ranks)");
  }
  std::string bytes;
  if (drawn_ > 1) absl::StrAppend(&bytes, "\x1b[", drawn_ - 1, "A");
  if (drawn_ > 0) bytes += "\r\x1b[J";
  absl::StrAppend(&bytes, lines);
  // Without wrapping, so that each takes exactly one row.
  if (!live.empty()) absl::StrAppend(&bytes, "\x1b[?7l", absl::StrJoin(live, "\n"), "\x1b[?7h");
  drawn_ = live.size();
  return bytes;
}

}  // namespace hvd::launcher
