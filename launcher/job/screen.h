// hvdrun's terminal. Finished lines scroll as usual, and below them stands a block of live rows,
// such as the ranks' progress bars, which is drawn again at each change.
#ifndef HVD_LAUNCHER_JOB_SCREEN_H_
#define HVD_LAUNCHER_JOB_SCREEN_H_

#include <optional>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "proto/supervisor.pb.h"

namespace hvd::launcher {

class Screen {
 public:
  // Empty unless hvdrun has a terminal to itself. It would erase what `tee` or a shell wrote there.
  static std::optional<Screen> Find();

  bool Shows(bool is_stderr) const { return is_stderr ? shows_stderr_ : shows_stdout_; }
  wire::WindowSize Size() const;
  // The bytes that replace the live rows by these lines and new live rows. The cursor stays at the
  // end of the last row, where a prompt wants it.
  std::string Update(absl::string_view lines, std::vector<std::string> live);
  // The user has pressed Enter, and the terminal has moved on.
  void NoteEnter() { ++drawn_; }

 private:
  Screen(bool shows_stdout, bool shows_stderr)
      : shows_stdout_(shows_stdout), shows_stderr_(shows_stderr) {}

  bool shows_stdout_;
  bool shows_stderr_;
  size_t drawn_ = 0;
};

}  // namespace hvd::launcher

#endif  // HVD_LAUNCHER_JOB_SCREEN_H_
