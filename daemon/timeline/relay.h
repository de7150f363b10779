// One agent's part in the timeline. Its ranks time their own collectives, so standing plans stay in
// use and nobody is woken for an event. Every 20 ms the agent passes the ranks' reports up the
// tree, and each agent on the way shifts them to its parent's clock. The root writes the file.
// For the event loop's thread.
#ifndef HVD_DAEMON_TIMELINE_RELAY_H_
#define HVD_DAEMON_TIMELINE_RELAY_H_

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "daemon/log.h"
#include "daemon/negotiation/host_tree.h"
#include "daemon/timeline/clock_offset.h"
#include "daemon/timeline/collator.h"
#include "daemon/timeline/file.h"
#include "platform/event_loop.h"
#include "window/host_segment.h"

namespace hvd {

class TimelineRelay {
 public:
  struct Context {
    EventLoop& loop;
    const HostTree& tree;
    const HostSegment& segment;
    const Log& log;
    int host;
    Activity::Type back_end;
    std::function<void(int host, TimelineMessage)> send;
    // Reports all exchanges that have ended.
    std::function<void(Collator&)> collect_exchanges;
    // Maps the path that the user named to the path that this generation writes.
    std::function<std::string(const std::string&)> own_path;
  };

  explicit TimelineRelay(Context context);

  // Starts the timeline that the job's settings ask for. Every host calls Start().
  absl::Status Start(const SetTimeline& request);
  // Starts or stops the timeline at rank 0's request. Rank 0 waits for the answer in the HostBlock.
  void Change(const SetTimeline& request);
  void Add(int rank, OpTimes times);
  void Receive(int host, TimelineMessage message);
  // Does the periodic work, if due. Call Work() only after reading the ranks' rings to their ends.
  void Work();
  // Passes on every report, even of collectives that some ranks have not reported.
  void Drain() { Flush(INT64_MAX); }

 private:
  absl::Status Open(const SetTimeline& request);
  void Switch(bool on);
  void Record();
  void Probe() const;
  void Flush(int64_t overdue);
  void PassOn(std::vector<TimelineRecord> records);
  void StopIfDue();
  void Answer(const absl::Status& outcome) const;

  const Context context_;
  const int parent_;
  const std::vector<HostTree::Branch> children_;
  Collator collator_;
  std::unique_ptr<TimelineFile> file_;

  ClockOffset clock_;
  int64_t probes_answered_ = 0;
  std::vector<TimelineRecord> held_;  // Kept back until the parent's clock is known.

  Fd timer_;
  std::optional<EventLoop::Watch> timer_watch_;  // While recording.
  bool due_ = false;
  int64_t periods_ = 0;
  std::optional<int64_t> last_period_;  // Set once recording has been switched off.
  size_t children_stopped_ = 0;
};

}  // namespace hvd

#endif  // HVD_DAEMON_TIMELINE_RELAY_H_
