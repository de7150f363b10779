#include "daemon/timeline/relay.h"

#include <algorithm>
#include <iterator>

#include "absl/time/clock.h"
#include "platform/status_macros.h"
#include "platform/timer.h"

namespace hvd {
namespace {

constexpr std::chrono::milliseconds kPeriod{20};
// How long a record waits for a local rank that has not reported, and may never.
constexpr int64_t kPatienceNanos = 1'000'000'000;
// Recording goes on briefly, since other ranks may lag behind rank 0 when it stops the timeline.
constexpr int kPeriodsAfterStop = 2;
constexpr int kFirstProbes = 8, kPeriodsPerProbe = 10;
constexpr ptrdiff_t kRecordsPerMessage = 4096;

}  // namespace

TimelineRelay::TimelineRelay(Context context)
    : context_(std::move(context)),
      parent_(context_.tree.ParentOf(context_.host)),
      children_(context_.tree.ChildrenOf(context_.host)),
      collator_(context_.host, context_.back_end) {}

absl::Status TimelineRelay::Start(const SetTimeline& request) {
  if (parent_ < 0) HVD_RETURN_IF_ERROR(Open(request));
  Record();
  return absl::OkStatus();
}

absl::Status TimelineRelay::Open(const SetTimeline& request) {
  Drain();
  const std::string path = context_.own_path(request.path);
  // The old file's thread must have ended first if the path is the same.
  if (file_ && file_->path() == path) file_.reset();
  auto file = TimelineFile::Create(
      path,
      {SteadyNanos(), absl::ToUnixMicros(absl::Now()), request.mark_cycles, context_.tree.names()},
      [log = context_.log](const std::string& text) { log.Write(LogLevel::kWarning, text); });
  if (!file.ok()) return absl::InvalidArgumentError(file.status().message());
  file_ = *std::move(file);
  return absl::OkStatus();
}

void TimelineRelay::Change(const SetTimeline& request) {
  if (parent_ >= 0) return;
  if (request.path.empty()) return timer_watch_ ? Switch(false) : Answer(absl::OkStatus());
  const absl::Status opened = Open(request);
  if (opened.ok()) Switch(true);
  Answer(opened);
}

void TimelineRelay::Answer(const absl::Status& outcome) const {
  HostBlock& host = context_.segment.host();
  auto& text = host.timeline_error;
  text[outcome.message().copy(text, sizeof(text) - 1)] = '\0';
  host.timeline_answers.fetch_add(1);
  context_.segment.Wake(0);
}

void TimelineRelay::Switch(bool on) {
  for (const HostTree::Branch& child : children_) context_.send(child.host, TimelineSwitch{on});
  children_stopped_ = 0;
  last_period_.reset();
  if (!on) last_period_ = periods_ + kPeriodsAfterStop;
  Record();
}

void TimelineRelay::Record() {
  if (timer_watch_) return;
  context_.segment.host().timeline = TimelineState::kRecording;
  timer_ = MakeTimer(kPeriod);
  timer_watch_.emplace(context_.loop, timer_.get(), [this] {
    ClearSignal(timer_.get());
    due_ = true;
  });
  Probe();
}

void TimelineRelay::Probe() const {
  if (parent_ >= 0) context_.send(parent_, ClockProbe{SteadyNanos()});
}

void TimelineRelay::Add(int rank, OpTimes times) {
  if (timer_watch_) collator_.Add(rank, std::move(times));
}

void TimelineRelay::Receive(int host, TimelineMessage message) {
  context_.loop.owner().Check();
  Match(
      message, [&](TimelineSwitch& change) { Switch(change.on); },
      [&](ClockProbe& probe) {
        if (host != parent_) return context_.send(host, ClockProbe{probe.asked, SteadyNanos()});
        clock_.Add(probe.asked, probe.parents, SteadyNanos());
        if (++probes_answered_ < kFirstProbes) Probe();
      },
      [&](TimelineRecords& theirs) { PassOn(std::move(theirs.records)); },
      [&](TimelineStopped&) { ++children_stopped_; });
}

void TimelineRelay::Work() {
  context_.loop.owner().Check();
  if (std::exchange(due_, false)) {
    if (++periods_ % kPeriodsPerProbe == 0) Probe();
    Flush(SteadyNanos() - kPatienceNanos);
  }
  if (last_period_) StopIfDue();
}

void TimelineRelay::Flush(int64_t overdue) {
  context_.loop.owner().Check();
  context_.collect_exchanges(collator_);
  PassOn(collator_.Take(overdue));
}

void TimelineRelay::PassOn(std::vector<TimelineRecord> records) {
  if (parent_ < 0) {
    if (file_ && !records.empty()) file_->Add(std::move(records));
    return;
  }
  std::ranges::move(records, std::back_inserter(held_));
  if (!clock_.known()) return;
  for (TimelineRecord& record : held_) record.Shift(clock_.offset());
  for (auto at = std::move_iterator(held_.begin()); at.base() != held_.end();) {
    const auto end = at + std::min(held_.end() - at.base(), kRecordsPerMessage);
    context_.send(parent_, TimelineRecords{{std::exchange(at, end), end}});
  }
  held_.clear();
}

void TimelineRelay::StopIfDue() {
  if (periods_ < *last_period_ || children_stopped_ < children_.size()) return;
  if (parent_ >= 0 && !clock_.known()) return;
  context_.segment.host().timeline = TimelineState::kReady;
  Drain();
  last_period_.reset();
  timer_watch_.reset();
  timer_.Close();
  if (parent_ >= 0) return context_.send(parent_, TimelineStopped{});
  file_.reset();
  Answer(absl::OkStatus());
}

}  // namespace hvd
