#include "launcher/job/pane.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"

namespace hvd::launcher {
namespace {

constexpr char kEscape = '\x1b';
constexpr char kResetStyle[] = "\x1b[0m";
constexpr size_t kMaxColumns = 1 << 16;  // A longer line is split.
constexpr size_t kMaxSequenceBytes = 2048;
constexpr size_t kMaxStyleBytes = 128;
constexpr size_t kMaxGlyphBytes = 4;
constexpr size_t kMaxLiveRows = 24;
constexpr size_t kMaxJump = 1000;

bool IsWhole(const std::string& escape) {
  if (escape.size() < 2) return false;
  const char last = escape.back();
  if (escape[1] == '[') return escape.size() > 2 && last >= '@' && last <= '~';
  if (escape[1] == ']') return last == '\a' || absl::EndsWith(escape, "\x1b\\");
  return last >= '0';
}

}  // namespace

std::vector<Pane::Line> Pane::Write(absl::string_view text) {
  for (const char byte : text) {
    // A stray escape must not swallow the lines that follow.
    if (byte == '\n' || escape_.size() > kMaxSequenceBytes) escape_.clear();
    if (byte == kEscape || !escape_.empty()) {
      escape_ += byte;
      if (!IsWhole(escape_)) continue;
      if (escape_[1] == '[') Obey();
      escape_.clear();
    } else if (byte == '\n') {
      NextRow();
    } else if (byte == '\r') {
      column_ = 0;
    } else if (byte == '\b') {
      column_ -= std::min<size_t>(column_, 1);
    } else if (byte == '\t' || static_cast<uint8_t>(byte) >= ' ') {
      Put(byte);
    }
  }
  // A program hides the cursor before it first draws what it will go back to.
  return Settle(cursor_hidden_ && reach_ == 0 ? kMaxLiveRows : std::min(reach_, kMaxLiveRows));
}

std::vector<Pane::Line> Pane::Finish() {
  while (!rows_.empty() && rows_.back().empty()) rows_.pop_back();
  row_ = rows_.size();
  std::vector<Line> lines = Settle(0);
  *this = {};
  return lines;
}

std::vector<std::string> Pane::LiveRows() const {
  std::vector<std::string> live;
  for (const Row& row : rows_) {
    Line line = Render(row);
    if (line.plain.find_first_not_of(' ') != line.plain.npos)
      live.push_back(std::move(line.styled));
  }
  return live;
}

Pane::Line Pane::Render(const Row& row) {
  Line line;
  absl::string_view style;
  for (const Cell& cell : row) {
    if (cell.style != style) line.styled += (style.empty() ? "" : kResetStyle) + cell.style;
    style = cell.style;
    line.styled += cell.glyph;
    line.plain += cell.glyph;
  }
  if (!style.empty()) line.styled += kResetStyle;
  return line;
}

void Pane::Put(char byte) {
  const bool continues = (byte & 0xC0) == 0x80 && column_ > 0 && column_ <= rows_[row_].size();
  if (continues && rows_[row_][column_ - 1].glyph.size() < kMaxGlyphBytes) {
    rows_[row_][column_ - 1].glyph += byte;
    return;
  }
  if (column_ >= kMaxColumns) NextRow();
  Row& row = rows_[row_];
  if (column_ >= row.size()) row.resize(column_ + 1);
  row[column_++] = {std::string(1, byte), style_};
}

void Pane::NextRow() {
  column_ = 0;
  if (++row_ == rows_.size()) rows_.emplace_back();
  if (++advance_ > 2 * reach_ + 2) reach_ = 0;
}

void Pane::MoveUp(size_t count) {
  for (; count > 0 && (row_ > 0 || rows_.size() < kMaxLiveRows); --count) {
    // The row that the program means has been printed for good, so it gets a new one.
    row_ > 0 ? static_cast<void>(--row_) : rows_.push_front({});
  }
  reach_ = std::max(reach_, rows_.size() - 1 - row_);
  advance_ = 0;
}

void Pane::Obey() {
  const std::string parameters = escape_.substr(2, escape_.size() - 3);
  size_t number = 0;
  number = absl::SimpleAtoi(parameters, &number) ? std::min(number, kMaxJump) : 0;
  const size_t count = std::max<size_t>(number, 1);
  switch (const char command = escape_.back()) {
    case 'm':
      if (parameters.find_first_not_of('0') == parameters.npos) return style_.clear();
      if (style_.size() > kMaxStyleBytes) style_.clear();
      style_ += escape_;
      return;
    case 'F':
      column_ = 0;
      [[fallthrough]];
    case 'A':
      return MoveUp(count);
    case 'B':
      row_ = std::min(row_ + count, rows_.size() - 1);
      return;
    case 'C':
      column_ += count;
      return;
    case 'D':
      column_ -= std::min(column_, count);
      return;
    case 'G':
      column_ = count - 1;
      return;
    case 'J':
      rows_.resize(row_ + 1);
      [[fallthrough]];
    case 'K':
      return rows_[row_].resize(number == 0 ? std::min(column_, rows_[row_].size()) : 0);
    default:
      if (parameters != "?25") return;
      cursor_hidden_ = command == 'l';
      if (!cursor_hidden_) reach_ = 0;
  }
}

std::vector<Pane::Line> Pane::Settle(size_t kept) {
  std::vector<Line> lines;
  for (; row_ > kept; --row_) {
    lines.push_back(Render(rows_.front()));
    rows_.pop_front();
  }
  return lines;
}

}  // namespace hvd::launcher
