#include "window/device/device_window.h"

#include <map>
#include <thread>
#include <vector>

#include "platform/status_macros.h"

namespace hvd {
namespace {

// Gathers the moves of one stage, so that they take few kernels.
class Stage final : public Mover {
 public:
  void Add(const Move& move) override { moves_.push_back(move); }
  void RunOn(Gpu& gpu) {
    if (!moves_.empty()) gpu.Run(moves_);
    moves_.clear();
  }

 private:
  std::vector<Move> moves_;
};

}  // namespace

DeviceRoute DeviceRoute::Of(const SetSegment& segment, const DevicesChosen& devices,
                            const std::string& uuid) {
  const Placement& hosts = segment.placement();
  // Several hosts may be one machine, so a GPU's identity includes its host.
  std::map<std::pair<int, std::string>, int> ids;
  std::vector<int> id_of_member(hosts.size());
  for (int host = 0; host < hosts.sites.size(); ++host) {
    for (const int member : hosts.sites[host]) {
      id_of_member[member] =
          ids.try_emplace({host, devices.uuids[member]}, ids.size()).first->second;
    }
  }
  if (!devices.have_nccl && (ids.size() > 1 || segment.geometry().always_exchange)) {
    return {true, hosts};
  }
  return {false, Placement::Of(hosts.ranks, id_of_member, ids[{hosts.site, uuid}])};
}

Window DeviceRoute::WindowIn(const SetSegment& segment) const {
  return through_host ? segment.window(SetSegment::Lane::kDevice) : segment.DeviceWindow(placement);
}

DeviceWindowOnStream::DeviceWindowOnStream(Gpu& gpu, std::shared_ptr<const SetSegment> segment,
                                           DeviceRoute route)
    : gpu_(gpu),
      segment_(std::move(segment)),
      route_(std::move(route)),
      window_(route_.WindowIn(*segment_)) {}

absl::StatusOr<std::unique_ptr<DeviceWindowOnStream>> DeviceWindowOnStream::Open(
    Gpu& gpu, std::shared_ptr<const SetSegment> segment, DeviceRoute route, GpuMemory slots) {
  std::unique_ptr<DeviceWindowOnStream> self(
      new DeviceWindowOnStream(gpu, std::move(segment), std::move(route)));
  HVD_ASSIGN_OR_RETURN(self->counters_, gpu.Pin(self->segment_->device_counter_pages()));
  if (!slots) {
    const Window& window = self->window_;
    HVD_ASSIGN_OR_RETURN(slots, gpu.Pin({window.slots, window.slots + window.shape.bytes()}));
  }
  self->window_.slots = slots.get();
  self->slots_ = std::move(slots);
  return self;
}

std::byte* DeviceWindowOnStream::OnGpu(const std::atomic<uint64_t>& counter) const {
  return counters_.get() +
         (reinterpret_cast<const std::byte*>(&counter) - segment_->device_counter_pages().data());
}

void DeviceWindowOnStream::WaitForOthers(int seat, std::atomic<uint64_t> StepCounters::*counter,
                                         uint64_t steps) {
  for (int other = 0; other < window_.counters.size(); ++other) {
    if (other != seat) gpu_.WaitUntil(OnGpu(window_.counters[other].*counter), steps);
  }
}

absl::Status DeviceWindowOnStream::KeepWithinReach(const std::atomic<uint64_t>& done,
                                                   const Check& check) const {
  // The driver blocks a call when its queue is full, and a failure could not interrupt it.
  constexpr uint64_t kMostQueuedSteps = 32;
  while (queued_ >= done.load() + kMostQueuedSteps) {
    HVD_RETURN_IF_ERROR(check());
    HVD_RETURN_IF_ERROR(gpu_.Poll().status());
    std::this_thread::sleep_for(std::chrono::microseconds(50));
  }
  return absl::OkStatus();
}

absl::Status DeviceWindowOnStream::QueueAsMember(int rank, std::span<const Task> tasks,
                                                 Bell& exchanger_bell, const Check& check) {
  const int seat = route_.placement.SeatOf(rank);
  const bool alone = window_.counters.size() == 1;
  StepCounters& own = window_.counters[seat];
  const Transfers transfers = MakeTransfers({&route_.placement, window_.shape, seat}, tasks);
  Stage stage;
  // A step's Take is queued after the next step's Put, so that the agent has a step to exchange
  // while this stream waits.
  const Transfer* untaken = nullptr;
  int64_t untaken_within = 0;
  for (const auto& transfer : transfers) {
    for (int64_t within = 0; within < transfer->steps(); ++within) {
      HVD_RETURN_IF_ERROR(KeepWithinReach(own.combined, check));
      const uint64_t step = queued_++;
      if (step >= window_.shape.depth) {
        WaitForOthers(seat, &StepCounters::taken, step - window_.shape.depth + 1);
      }
      transfer->Put(within, window_.slot(step), stage);
      stage.RunOn(gpu_);
      if (transfer->combines()) {
        if (!alone) gpu_.Set(OnGpu(own.put), step + 1);
        WaitForOthers(seat, &StepCounters::put, step + 1);
        transfer->Combine(within, window_.slot(step), stage);
        stage.RunOn(gpu_);
      }
      gpu_.Set(OnGpu(own.combined), step + 1);
      if (route_.through_host && window_.shape.exchanged) gpu_.Ring(exchanger_bell);
      if (untaken) QueueTake(seat, *untaken, untaken_within, step - 1);
      untaken = transfer.get();
      untaken_within = within;
    }
  }
  if (untaken) QueueTake(seat, *untaken, untaken_within, queued_ - 1);
  return absl::OkStatus();
}

void DeviceWindowOnStream::QueueTake(int seat, const Transfer& transfer, int64_t within,
                                     uint64_t step) {
  if (window_.shape.exchanged) {
    gpu_.WaitUntil(OnGpu(window_.exchange->exchanged), step + 1);
  } else {
    WaitForOthers(seat, &StepCounters::combined, step + 1);
  }
  Stage stage;
  transfer.Take(within, window_.slot(step), stage);
  stage.RunOn(gpu_);
  if (window_.counters.size() > 1) gpu_.Set(OnGpu(window_.counters[seat].taken), step + 1);
}

absl::Status DeviceWindowOnStream::QueueExchange(std::span<const Task> tasks,
                                                 Collectives& collectives, const Check& check) {
  for (const auto& transfer : MakeTransfers({&route_.placement, window_.shape}, tasks)) {
    for (int64_t within = 0; within < transfer->steps(); ++within) {
      HVD_RETURN_IF_ERROR(KeepWithinReach(window_.exchange->exchanged, check));
      const uint64_t step = queued_++;
      WaitForOthers(-1, &StepCounters::combined, step + 1);
      HVD_RETURN_IF_ERROR(transfer->Exchange(within, window_.slot(step), collectives));
      gpu_.Set(OnGpu(window_.exchange->exchanged), step + 1);
    }
  }
  return absl::OkStatus();
}

void ReleaseWaitsOn(const Window& window) {
  // A GPU compares counters by their signed difference, so a much larger value would look smaller.
  constexpr uint64_t kBeyondAllSteps = uint64_t{1} << 62;
  for (StepCounters& counters : window.counters) {
    counters.put = counters.combined = counters.taken = kBeyondAllSteps;
  }
  window.exchange->exchanged = kBeyondAllSteps;
}

}  // namespace hvd
