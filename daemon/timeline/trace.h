// Turns records into Chrome trace events, laid out as Horovod's are: each tensor name is a
// process, and each host a thread of that process.
#ifndef HVD_DAEMON_TIMELINE_TRACE_H_
#define HVD_DAEMON_TIMELINE_TRACE_H_

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "daemon/timeline/record.h"

namespace hvd {

struct TraceOptions {
  int64_t origin = 0;               // The time that becomes `ts` 0...
  int64_t origin_epoch_micros = 0;  // ...and what the wall clock showed then.
  bool mark_cycles = false;
  std::vector<std::string> host_names;
};

class Trace {
 public:
  // Bounds the memory. Beyond this many rows, all rows are forgotten, and a name that comes again
  // gets a new process.
  static constexpr size_t kMostRows = 1 << 18;

  explicit Trace(TraceOptions options) : options_(std::move(options)) {}

  // The first event of the array.
  std::string Header() const;
  // Appends events, each after a comma.
  void Append(const TimelineRecord& record, std::string& text);

 private:
  class Row;
  Row RowOf(const TimelineRecord& record, std::string& text);

  const TraceOptions options_;
  int64_t last_pid_ = 0;
  absl::flat_hash_map<std::string, int64_t> pids_;
  absl::flat_hash_map<std::pair<int64_t, int32_t>, int64_t> last_times_;  // By pid and host.
};

}  // namespace hvd

#endif  // HVD_DAEMON_TIMELINE_TRACE_H_
