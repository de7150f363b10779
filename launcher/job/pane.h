// What a terminal would show of one stream of one rank. Progress bars move the cursor, so the last
// rows may still change. Pure.
#ifndef HVD_LAUNCHER_JOB_PANE_H_
#define HVD_LAUNCHER_JOB_PANE_H_

#include <deque>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"

namespace hvd::launcher {

class Pane {
 public:
  struct Line {
    std::string styled;  // With its colours, which end with the line.
    std::string plain;
  };

  // Takes any piece of the stream. Returns the lines that can no longer change.
  std::vector<Line> Write(absl::string_view text);
  // Returns the remaining lines, as the stream has ended.
  std::vector<Line> Finish();
  // The rows that may still change, with their colours.
  std::vector<std::string> LiveRows() const;

 private:
  struct Cell {
    std::string glyph = " ";
    std::string style;
  };
  using Row = std::vector<Cell>;

  static Line Render(const Row& row);
  void Put(char byte);
  void NextRow();
  void MoveUp(size_t count);
  // `escape_` is a whole control sequence.
  void Obey();
  // Leaves `kept` rows above the cursor.
  std::vector<Line> Settle(size_t kept);

  std::deque<Row> rows_{1};
  size_t row_ = 0;
  size_t column_ = 0;
  std::string style_;   // The sequences that have set the colours since the last reset.
  std::string escape_;  // An unfinished sequence.
  bool cursor_hidden_ = false;
  // How many rows the program has lately gone back, and how many it has gone on since.
  size_t reach_ = 0;
  size_t advance_ = 0;
};

}  // namespace hvd::launcher

#endif  // HVD_LAUNCHER_JOB_PANE_H_
