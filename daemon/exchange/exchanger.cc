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

Exchanger::Exchanger(const HostSegment& host, Bell& bell, std::unique_ptr<Backend> backend,
                     Compression compression, std::function<void(absl::Status)> on_error)
    : host_(host),
      bell_(bell),
      backend_(std::move(backend)),
      compression_(compression),
      thread_("hvd-exchange", std::move(on_error)) {}

Exchanger::~Exchanger() {
  thread_.Stop();
  backend_->Abort();
  bell_.Ring();
  thread_.Join();
}

void Exchanger::Add(int64_t serial, std::shared_ptr<const SetSegment> segment, Batch batch,
                    std::shared_ptr<const DeviceRoute> route) {
  unfinished_.fetch_add(1);
  thread_.Add([this, serial, segment = std::move(segment), batch = std::move(batch),
               route = std::move(route)] {
    Channel& channel = channels_[serial];
    channel.segment = segment;
    HVD_RETURN_IF_ERROR(Exchange(serial, channel, LaneOf(channel, route), batch));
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

Lane& Exchanger::LaneOf(Channel& channel, const std::shared_ptr<const DeviceRoute>& route) {
  if (channel.lane && route == channel.route) return *channel.lane;
  channel.lane.reset();
  channel.route = route;
  if (route)
    return channel.lane.emplace(route->placement(), route->WindowAt(route->shared().data(), {}),
                                -1);
  const SetSegment& segment = *channel.segment;
  return channel.lane.emplace(segment.placement(), segment.window(SetSegment::Lane::kScheduled),
                              -1);
}

absl::Status Exchanger::Exchange(int64_t serial, Channel& channel, Lane& lane, const Batch& batch) {
  thread_.owner().Check();
  Times times{.begun = SteadyNanos()};
  const uint64_t end = lane.Enqueue(MakeTransfers(lane.viewpoint().At(batch.pace), TasksOf(batch)));
  if (lane.idle()) return absl::OkStatus();

  if (!channel.collectives) HVD_RETURN_IF_ERROR(Open(serial, *channel.segment, channel));
  if (channel.compressing) channel.compressing->Expect(batch);
  if (batch.pace.chunk_bytes > 0) backend_->SetTreeThreshold(batch.pace.tree_threshold_bytes);
  // Recorded before the ranks can finish, so that the timeline has the exchange when their times
  // come.
  const auto record_times = [&] {
    if (lane.passed() + 1 < end || host_.host().timeline != TimelineState::kRecording) return;
    const std::lock_guard lock(times_mutex_);
    times_.push_back({batch, times.begun, times.sending, SteadyNanos()});
  };
  const bool on_device = batch.first().signature.on_device;
  while (!lane.idle()) {
    HVD_RETURN_IF_ERROR(AwaitCombined(lane));
    // Other hosts may not have heard of the end yet, and would take these bytes for a result.
    if (on_device && host_.host().streams_released) {
      return absl::CancelledError("a rank has cut work on GPUs short");
    }
    if (times.sending == 0) times.sending = SteadyNanos();
    HVD_RETURN_IF_ERROR(lane.Exchange(0, *channel.collectives, record_times));
    if (!on_device) host_.Notify(channel.segment->local_ranks());
  }
  return absl::OkStatus();
}

absl::Status Exchanger::AwaitCombined(Lane& lane) {
  while (!lane.CanExchange()) {
    if (spinner_.Spin()) continue;
    const uint32_t ticket = bell_.Arm();
    if (thread_.stopping()) return absl::CancelledError("the generation has ended");
    // The timeout guards against a rank that has overwritten the bell.
    if (!lane.CanExchange()) bell_.Sleep(ticket, std::chrono::milliseconds(250));
    bell_.Disarm();
  }
  spinner_.EndWait();
  return absl::OkStatus();
}

}  // namespace hvd
