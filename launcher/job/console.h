// hvdrun's output: ranks' lines, whole and prefixed, and its own.
#ifndef HVD_LAUNCHER_JOB_CONSOLE_H_
#define HVD_LAUNCHER_JOB_CONSOLE_H_

#include <array>
#include <cstdint>
#include <deque>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "launcher/options/options.h"

namespace hvd::launcher {

class Console {
 public:
  explicit Console(const Options& options);

  absl::Status MakeOutputFolder() const;
  // Any piece of a worker's output. Lines are printed when they end.
  void Relay(int64_t worker, int rank, bool is_stderr, absl::string_view text);
  // Ends the worker's unfinished lines.
  void Flush(int64_t worker, int rank);
  std::vector<std::string> LastLines(int64_t worker) const;

  void Say(absl::string_view message);
  void Trace(absl::string_view message);
  // Text that needs no prefix.
  void Print(bool is_stderr, absl::string_view text);

  // From now on, output that nobody reads is dropped instead of waited for.
  void Hurry() { hurried_ = true; }
  // Nobody reads standard output any more.
  bool abandoned() const { return closed_[0]; }

 private:
  struct Stream {
    std::string line;
    bool after_return = false;
  };
  struct Source {
    std::array<Stream, 2> streams;
    std::deque<std::string> last_lines;
  };

  void Copy(int rank, bool is_stderr, absl::string_view text);

  const Options& options_;
  std::map<int64_t, Source> sources_;
  std::map<std::pair<int, bool>, bool> copies_;  // Whether each file that was begun still works.
  std::array<bool, 2> closed_ = {};
  bool hurried_ = false;
};

}  // namespace hvd::launcher

#endif  // HVD_LAUNCHER_JOB_CONSOLE_H_
