// What agents tell each other for the timeline. Times are nanoseconds on the sender's steady clock.
#ifndef HVD_DAEMON_TIMELINE_RECORD_H_
#define HVD_DAEMON_TIMELINE_RECORD_H_

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include "proto/request.h"

namespace hvd {

struct RankReady {
  int rank = 0;
  int64_t time = 0;
  static void Fields(auto& self, auto& visit) { visit(self.rank, self.time); }
};

// One phase of a collective. A phase begins when the previous one ends.
struct Activity {
  enum class Type : uint8_t {
    kQueue,
    kCopyIn,
    kSharedMemory,
    kAgents,
    kGloo,
    kOneCcl,
    kCopyOut,
    kGpu
  };
  Type type = Type::kQueue;
  int64_t end = 0;

  bool IsValid() const { return type <= Type::kGpu; }
  static void Fields(auto& self, auto& visit) { visit(self.type, self.end); }
};

// One collective on one host.
struct TimelineRecord {
  int host = 0;
  std::string name;  // Any bytes.
  Kind kind = Kind::kAllreduce;
  int tensor_count = 0;
  TensorSpec first_tensor;
  std::vector<RankReady> ready;  // Ascending in time.
  int64_t scheduled = 0;         // The end of negotiation.
  bool starts_batch = false;
  std::vector<Activity> activities;  // Empty if the collective was refused.

  void Shift(int64_t nanoseconds) {
    scheduled += nanoseconds;
    for (RankReady& rank : ready) rank.time += nanoseconds;
    for (Activity& activity : activities) activity.end += nanoseconds;
  }
  bool IsValid() const { return static_cast<int>(kind) < kKindCount && !ready.empty(); }
  static void Fields(auto& self, auto& visit) {
    visit(self.host, self.name, self.kind, self.tensor_count, self.first_tensor, self.ready,
          self.scheduled, self.starts_batch, self.activities);
  }
};

// Sent down the tree, to start or stop recording.
struct TimelineSwitch {
  bool on = false;
  static void Fields(auto& self, auto& visit) { visit(self.on); }
};

// Sent to the parent, which returns it with its own time in `parents`.
struct ClockProbe {
  int64_t asked = 0, parents = 0;
  static void Fields(auto& self, auto& visit) { visit(self.asked, self.parents); }
};

// Sent up the tree. The times are already on the parent's clock.
struct TimelineRecords {
  std::vector<TimelineRecord> records;
  static void Fields(auto& self, auto& visit) { visit(self.records); }
};

// Sent up the tree once the subtree, after being switched off, has sent all its records.
struct TimelineStopped {};

using TimelineMessage = std::variant<TimelineSwitch, ClockProbe, TimelineRecords, TimelineStopped>;

}  // namespace hvd

#endif  // HVD_DAEMON_TIMELINE_RECORD_H_
