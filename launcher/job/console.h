// hvdrun's output: the ranks' lines, each whole and with a prefix, and hvdrun's own messages.
#ifndef HVD_LAUNCHER_JOB_CONSOLE_H_
#define HVD_LAUNCHER_JOB_CONSOLE_H_

#include <array>
#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "launcher/job/pane.h"
#include "launcher/job/screen.h"
#include "launcher/options/options.h"

namespace hvd::launcher {

class Console {
 public:
  explicit Console(const Options& options);
  ~Console();

  absl::Status MakeOutputFolder() const;
  // Takes any piece of a worker's output, and prints the lines that it completes.
  void Relay(int64_t worker, int rank, bool is_stderr, absl::string_view text);
  // Ends the worker's unfinished lines.
  void Flush(int64_t worker, int rank);
  std::vector<std::string> LastLines(int64_t worker) const;
  // For a job that starts again, and uses the same ids.
  void ForgetWorkers() { sources_.clear(); }

  // The part of each worker's order that asks for terminals.
  wire::Order::Start Terminals() const;
  // That worker's output is shown in any case, and its prompts at once.
  void GiveInputTo(std::optional<int64_t> worker) { holder_ = worker; }
  // The worker has been sent this input, which a terminal has shown as it was typed.
  void Echo(int64_t worker, int rank, absl::string_view text);

  void Say(absl::string_view message);
  void Trace(absl::string_view message);
  // Writes text as it is, with no prefix.
  void Print(bool is_stderr, absl::string_view text);

  // From now on, output that nobody reads is dropped instead of waited for.
  void Hurry() { hurried_ = true; }
  // Nobody reads standard output any more.
  bool abandoned() const { return closed_[0]; }

 private:
  struct Stream {
    std::string line;
    bool after_return = false;
    Pane pane;  // On a terminal, in place of the two above.
  };
  struct Source {
    std::array<Stream, 2> streams;
    std::deque<std::string> last_lines;
  };

  using StreamId = std::pair<int64_t, bool>;  // The worker, and whether it is standard error.

  bool OnScreen(bool is_stderr) const { return screen_ && screen_->Shows(is_stderr); }
  bool IsShown(int64_t worker, int rank) const;
  std::string Prefix(int rank, bool is_stderr) const;
  void RelayLines(int64_t worker, int rank, bool is_stderr, absl::string_view text);
  void RelayToScreen(int64_t worker, int rank, bool is_stderr,
                     const std::vector<Pane::Line>& lines);
  void Remember(int64_t worker, const std::string& line);
  void Write(bool is_stderr, absl::string_view text);
  void NoteLoss(bool is_stderr, size_t bytes, int error);
  // Appends to the rank's file under --output-filename.
  void Copy(int rank, bool is_stderr, absl::string_view text);

  const Options& options_;
  std::optional<Screen> screen_;
  std::map<int64_t, Source> sources_;
  std::map<StreamId, std::vector<std::string>> live_rows_;
  std::optional<int64_t> holder_;
  // Without a screen: the stream whose unfinished line has been printed, and how much of it.
  std::optional<StreamId> prompt_;
  size_t prompt_bytes_ = 0;
  std::map<std::pair<int, bool>, bool> copies_;  // Whether each file that was begun still works.
  std::array<bool, 2> closed_ = {};              // For stdout and stderr, as is the next.
  std::array<size_t, 2> lost_bytes_ = {};
  bool hurried_ = false;
};

}  // namespace hvd::launcher

#endif  // HVD_LAUNCHER_JOB_CONSOLE_H_
