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

// It begins when the one before it ends.
struct Activity {
  enum class Type : uint8_t { kQueue, kCopyIn, kSharedMemory, kGloo, kOneCcl, kCopyOut, kGpu };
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
  std::vector<Activity> activities;  // None if it was refused.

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

// Down the tree.
struct TimelineSwitch {
  bool on = false;
  static void Fields(auto& self, auto& visit) { visit(self.on); }
};

// Up the tree, and back with the parent's time.
struct ClockProbe {
  int64_t asked = 0, parents = 0;
  static void Fields(auto& self, auto& visit) { visit(self.asked, self.parents); }
};

// Up the tree, already on the parent's clock.
struct TimelineRecords {
  std::vector<TimelineRecord> records;
  static void Fields(auto& self, auto& visit) { visit(self.records); }
};

// Up the tree: the subtree has sent all that it had when it was switched off.
struct TimelineStopped {};

using TimelineMessage = std::variant<TimelineSwitch, ClockProbe, TimelineRecords, TimelineStopped>;

}  // namespace hvd

#endif  // HVD_DAEMON_TIMELINE_RECORD_H_
