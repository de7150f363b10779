#include "daemon/exchange/exchanger.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "platform/status_macros.h"
#include "platform/timer.h"

namespace hvd {

Group GroupOf(std::string name, const Placement& placement) {
  Group group{.name = std::move(name), .sites = placement.site_ids, .position = placement.site};
  for (const std::vector<int>& members : placement.sites) {
    group.weights.push_back(static_cast<int>(members.size()));
  }
  return group;
}

std::vector<Task> TasksOf(const Batch& batch) {
  std::vector<Task> tasks;
  tasks.reserve(batch.items.size());
  for (const Item& item : batch.items) tasks.push_back({&item, {}});
  return tasks;
}

Exchanger::Exchanger(const HostSegment& host, std::unique_ptr<Backend> backend,
                     Compression compression, std::function<void(absl::Status)> on_error)
    : host_(host),
      backend_(std::move(backend)),
      compression_(compression),
      thread_("hvd-exchange", std::move(on_error)) {}

Exchanger::~Exchanger() {
  thread_.Stop();
  backend_->Abort();
  host_.host().exchanger_bell.Ring();
  thread_.Join();
}

void Exchanger::Add(int64_t serial, std::shared_ptr<const SetSegment> segment, Batch batch) {
  unfinished_.fetch_add(1);
  thread_.Add([this, serial, segment = std::move(segment), batch = std::move(batch)] {
    HVD_RETURN_IF_ERROR(Exchange(serial, *segment, batch));
    if (unfinished_.fetch_sub(1) == 2) host_.WakeAgent();
    return absl::OkStatus();
  });
}

void Exchanger::Connect(int64_t serial, std::shared_ptr<const SetSegment> segment) {
  thread_.Add([this, serial, segment = std::move(segment)] {
    return Open(serial, *segment, channels_[serial]);
  });
}

void Exchanger::RemoveSet(int64_t serial) {
  thread_.Add([this, serial] {
    channels_.erase(serial);
    return absl::OkStatus();
  });
}

void Exchanger::CollectTimes(Collator& collator) {
  const std::lock_guard lock(times_mutex_);
  for (const Times& it : times_) collator.AddExchange(it.batch, it.begun, it.sending, it.done);
  times_.clear();
}

absl::Status Exchanger::Open(int64_t serial, const SetSegment& segment, Channel& channel) {
  thread_.owner().Check();
  HVD_ASSIGN_OR_RETURN(channel.collectives,
                       backend_->Open(GroupOf(absl::StrCat("set", serial), segment.placement())));
  if (compression_ == Compression::kNone) return absl::OkStatus();
  auto compressing =
      std::make_unique<CompressingCollectives>(std::move(channel.collectives), compression_);
  channel.compressing = compressing.get();
  channel.collectives = std::move(compressing);
  return absl::OkStatus();
}

absl::Status Exchanger::Exchange(int64_t serial, const SetSegment& segment, const Batch& batch) {
  thread_.owner().Check();
  Times times{.begun = SteadyNanos()};
  const auto lane =
      batch.first().signature.on_device ? SetSegment::Lane::kDevice : SetSegment::Lane::kScheduled;
  const Window window = segment.window(lane);
  const Transfers transfers =
      MakeTransfers(Viewpoint{&segment.placement(), window.shape}.At(batch.pace), TasksOf(batch));
  if (transfers.empty()) return absl::OkStatus();

  Channel& channel = channels_[serial];
  if (!channel.collectives) HVD_RETURN_IF_ERROR(Open(serial, segment, channel));
  if (channel.compressing) channel.compressing->Expect(batch);
  if (batch.pace.chunk_bytes > 0) backend_->SetTreeThreshold(batch.pace.tree_threshold_bytes);
  uint64_t& steps = channel.steps[lane];
  for (const auto& transfer : transfers) {
    for (int64_t within = 0; within < transfer->steps(); ++within) {
      HVD_RETURN_IF_ERROR(AwaitCombined(window, steps + 1));
      // Other hosts may not have heard of the end yet, and would take these bytes for a result.
      if (lane == SetSegment::Lane::kDevice && host_.host().streams_released) {
        return absl::CancelledError("a rank has cut work on GPUs short");
      }
      if (times.sending == 0) times.sending = SteadyNanos();
      HVD_RETURN_IF_ERROR(transfer->Exchange(within, window.slot(steps), *channel.collectives));
      // Recorded before the ranks can finish, so that the timeline has the exchange when their
      // times come.
      if (transfer == transfers.back() && within + 1 == transfer->steps() &&
          host_.host().timeline == TimelineState::kRecording) {
        const std::lock_guard lock(times_mutex_);
        times_.push_back({batch, times.begun, times.sending, SteadyNanos()});
      }
      window.exchange->exchanged.store(++steps);
      if (lane == SetSegment::Lane::kScheduled) host_.Notify(segment.local_ranks());
    }
  }
  return absl::OkStatus();
}

absl::Status Exchanger::AwaitCombined(const Window& window, uint64_t steps) const {
  const auto all_combined = [&] {
    return std::ranges::all_of(window.counters,
                               [&](const StepCounters& seat) { return seat.combined >= steps; });
  };
  Bell& bell = host_.host().exchanger_bell;
  while (!all_combined()) {
    const uint32_t ticket = bell.Arm();
    if (thread_.stopping()) return absl::CancelledError("the generation has ended");
    // The timeout guards against a rank that has overwritten the bell.
    if (!all_combined()) bell.Sleep(ticket, std::chrono::milliseconds(250));
    bell.Disarm();
  }
  return absl::OkStatus();
}

}  // namespace hvd
