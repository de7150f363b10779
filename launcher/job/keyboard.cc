#include "launcher/job/keyboard.h"

#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>

namespace hvd::launcher {
namespace {

constexpr size_t kPieceBytes = 1 << 16;

}  // namespace

void Keyboard::Handle(const wire::Event::Request& request) {
  const wire::Reader& id = request.reader();
  if (id.debugger() == 0) {
    chosen_ = {.id = id, .has_turn = true, .wants_text = true};
    return;
  }
  if (request.wish() == wire::Event::Request::TURN) return debuggers_.push_back({id});
  const auto found = std::ranges::find_if(debuggers_, [&](const Reader& it) {
    return it.id.worker() == id.worker() && it.id.debugger() == id.debugger();
  });
  if (found == debuggers_.end()) return;
  found->wants_text = true;
  if (request.wish() == wire::Event::Request::DONE) debuggers_.erase(found);
}

void Keyboard::Poll(const std::function<bool(int64_t)>& has_ended) {
  std::erase_if(debuggers_, [&](const Reader& it) { return has_ended(it.id.worker()); });
  if (chosen_ && has_ended(chosen_->id.worker())) chosen_.reset();
  Reader* reader = !debuggers_.empty() ? &debuggers_.front() : chosen_ ? &*chosen_ : nullptr;
  if (reader && !std::exchange(reader->has_turn, true)) Answer(*reader, "");
  // A job in the background would be stopped for reading its terminal.
  const pid_t foreground = tcgetpgrp(STDIN_FILENO);
  if (!reader || !reader->wants_text || (foreground > 0 && foreground != getpgrp()))
    return watch_.reset();
  if (const std::optional<std::string> text = Take(/*one_line=*/!debuggers_.empty())) {
    reader->wants_text = false;
    watch_.reset();
    Answer(*reader, *text);
  } else if (!watch_) {
    // No file gets here, which epoll would refuse: a file is always readable.
    watch_.emplace(loop_, STDIN_FILENO, [] {});
  }
}

std::optional<int64_t> Keyboard::debugged() const {
  return debuggers_.empty() ? std::nullopt : std::optional(debuggers_.front().id.worker());
}

std::optional<int64_t> Keyboard::holder() const {
  return debuggers_.empty() && chosen_ ? std::optional(chosen_->id.worker()) : debugged();
}

std::optional<std::string> Keyboard::Take(bool one_line) {
  const auto is_enough = [&] {
    return one_line ? unread_.find('\n') != unread_.npos || unread_.size() >= kPieceBytes
                    : !unread_.empty();
  };
  while (!is_enough() && !input_ended_) {
    if (pollfd input{.fd = STDIN_FILENO, .events = POLLIN}; poll(&input, 1, 0) <= 0) return {};
    std::array<char, kPieceBytes> piece;
    const ssize_t length = read(STDIN_FILENO, piece.data(), piece.size());
    if (length < 0 && (errno == EAGAIN || errno == EINTR)) return {};
    unread_.append(piece.data(), std::max<ssize_t>(length, 0));
    input_ended_ = length <= 0;
  }
  const size_t line = std::min(unread_.find('\n'), unread_.size());
  std::string text = unread_.substr(0, one_line ? line + 1 : unread_.size());
  unread_.erase(0, text.size());
  if (isatty(STDIN_FILENO)) input_ended_ = false;  // Ctrl-D ends the input of one reader.
  return text;
}

void Keyboard::Answer(const Reader& reader, const std::string& text) const {
  wire::Order::Input input;
  *input.mutable_reader() = reader.id;
  input.set_text(text);
  send_(input);
}

}  // namespace hvd::launcher
