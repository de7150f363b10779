#ifndef HVD_DAEMON_TIMELINE_FILE_H_
#define HVD_DAEMON_TIMELINE_FILE_H_

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "daemon/timeline/trace.h"
#include "platform/fd.h"

namespace hvd {

// A timeline that is a complete JSON array after every write. A thread of its own formats and
// writes, so a slow or full disk loses events but never holds up the job.
class TimelineFile {
 public:
  // Records that arrive while this many wait for the disk are dropped.
  static constexpr size_t kMostWaiting = 1 << 18;
  // Called on the writing thread, once for each kind of loss.
  using Warn = std::function<void(const std::string&)>;

  static absl::StatusOr<std::unique_ptr<TimelineFile>> Create(const std::string& path,
                                                              TraceOptions options, Warn warn);
  // Blocks until the records that still wait have been written.
  ~TimelineFile();

  const std::string& path() const { return path_; }
  // Each call wakes the writing thread, so pass many records at once.
  void Add(std::vector<TimelineRecord> records);

 private:
  TimelineFile(std::string path, Fd file, TraceOptions options, Warn warn);
  void Run();
  absl::Status Extend(std::string& text);

  const std::string path_;
  const Fd file_;
  const Warn warn_;
  Trace trace_;
  int64_t end_ = 0;  // Where the closing bracket's line starts.

  std::mutex mutex_;  // Guards waiting_, overflowed_ and closing_.
  std::vector<TimelineRecord> waiting_;
  bool overflowed_ = false;
  bool closing_ = false;
  std::condition_variable changed_;
  std::thread writer_;
};

}  // namespace hvd

#endif  // HVD_DAEMON_TIMELINE_FILE_H_
