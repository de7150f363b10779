#include "client/runtime/device_work.h"

#include <algorithm>
#include <cstdlib>
#include <limits>
#include <thread>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "client/runtime/background_thread.h"
#include "platform/status_macros.h"
#include "window/device/loader.h"

namespace hvd {
namespace {

// Under MPS the agent's kernels run beside the trainer's, so requests go as soon as they are worth
// a launch. Otherwise those kernels would interrupt backward, so requests are held until a caller
// waits.
absl::StatusOr<int64_t> HoldBytes(const Gpu& gpu) {
  bool overlap = gpu.overlaps_processes();
  if (const char* text = std::getenv("HVD_GPU_OVERLAP");
      text && !absl::SimpleAtob(text, &overlap)) {
    return absl::InvalidArgumentError(
        absl::StrCat("HVD_GPU_OVERLAP is \"", text, "\", but must be 0 or 1"));
  }
  return overlap ? int64_t{24} << 20 : std::numeric_limits<int64_t>::max();
}

}  // namespace

absl::StatusOr<int64_t> DeviceWork::Prepare(Op& op, void* stream) {
  const std::lock_guard lock(mutex_);
  if (!gpu_) {
    HVD_ASSIGN_OR_RETURN(const auto driver, LoadGpuDriver());
    HVD_ASSIGN_OR_RETURN(auto gpu, driver->OpenOrdinal(op.device_ordinal));
    HVD_ASSIGN_OR_RETURN(hold_bytes_, HoldBytes(*gpu));
    HVD_ASSIGN_OR_RETURN(releaser_, StartBackgroundThread([this](const std::stop_token& stop) {
                           ReleaseWaitsAtTheEnd(stop);
                         }));
    gpu_ = std::move(gpu);
    ordinal_ = op.device_ordinal;
    ledger_.Send(UseDevice{gpu_->uuid()});
    in_use_ = true;
    link_.own_block().progress_bell.Ring();
  }
  if (op.device_ordinal != ordinal_) {
    return Refuse(op, absl::StrCat("the tensor is on GPU ", op.device_ordinal,
                                   ", but this rank communicates through GPU ", ordinal_,
                                   ", which its first GPU tensor was on; move the tensor there"));
  }
  if (op.signature().on_device) {
    op.device = std::make_unique<DevicePart>(DevicePart{.gpu = gpu_,
                                                        .submit_stream = stream,
                                                        .result_stream = gpu_->stream(),
                                                        .sequence = ++events_,
                                                        .inputs_ready = gpu_->Record(stream)});
  }
  return hold_bytes_;
}

absl::Status DeviceWork::ChooseDevices(const ProcessSet& set, const DevicesChosen& devices) {
  auto state = std::make_shared<SetOnDevice>();
  state->segment = set.segment;
  state->route = DeviceRoute::Of(*set.segment, devices, devices.uuids[set.member]);
  state->have_nccl = devices.have_nccl;
  sets_[set.id] = state;
  if (state->route.through_host) return OpenWindow(*state, nullptr);
  without_window_.push_back(state);
  return absl::OkStatus();
}

absl::Status DeviceWork::OpenWindow(SetOnDevice& set, GpuMemory slots) {
  HVD_ASSIGN_OR_RETURN(set.window,
                       DeviceWindowOnStream::Open(*gpu_, set.segment, set.route, std::move(slots)));
  const std::lock_guard lock(windows_mutex_);
  std::erase_if(windows_, [](const auto& entry) { return entry.first.expired(); });
  windows_.emplace_back(set.segment, set.route.WindowIn(*set.segment));
  return absl::OkStatus();
}

absl::Status DeviceWork::MapWindow() {
  HVD_ASSIGN_OR_RETURN(const Fd descriptor, link_.ReceiveDescriptor());
  const std::shared_ptr<SetOnDevice> set = std::move(without_window_.front());
  without_window_.pop_front();
  HVD_ASSIGN_OR_RETURN(
      GpuMemory slots,
      gpu_->MapWindow(descriptor, set->route.WindowIn(*set->segment).shape.bytes()));
  return OpenWindow(*set, std::move(slots));
}

void DeviceWork::Add(int set, Work work) { waiting_.emplace_back(sets_.at(set), std::move(work)); }

void DeviceWork::RemoveSet(int set) {
  if (auto node = sets_.extract(set)) removed_.push_back(std::move(node.mapped()));
}

absl::StatusOr<std::vector<Work>> DeviceWork::Advance() {
  std::vector<Work> queued;
  for (; !waiting_.empty() && waiting_.front().first->window; waiting_.pop_front()) {
    HVD_RETURN_IF_ERROR(Queue(*waiting_.front().first, waiting_.front().second));
    queued.push_back(std::move(waiting_.front().second));
  }
  return queued;
}

absl::Status DeviceWork::Queue(SetOnDevice& set, Work& work) {
  // Waiting for the latest event of each stream covers that stream's earlier events.
  std::map<void*, const DevicePart*> latest;
  for (const OpPtr& op : work.ops) {
    if (!op) continue;
    const DevicePart*& part = latest[op->device->submit_stream];
    if (!part || part->sequence < op->device->sequence) part = op->device.get();
  }
  for (const auto& [stream, part] : latest) gpu_->Await(gpu_->stream(), part->inputs_ready);
  queued_ = true;
  HostBlock& host = link_.segment().host();
  HVD_RETURN_IF_ERROR(
      set.window->QueueAsMember(link_.topology().rank, work.Tasks(), host.exchanger_bell, [&] {
        const absl::Status agent = link_.CheckAgent();
        return host.ending.load() == Ending::kNone ? agent : link_.Ended();
      }));
  const GpuEvent done = gpu_->Record(gpu_->stream());
  for (const OpPtr& op : work.ops) {
    if (op) op->device->results_ready = done;
  }
  return absl::OkStatus();
}

absl::StatusOr<bool> DeviceWork::Poll() {
  if (!waiting_.empty()) return false;
  if (queued_) {
    HVD_ASSIGN_OR_RETURN(const bool dry, gpu_->Poll());
    if (!dry) return false;
    queued_ = false;
  }
  removed_.clear();
  return true;
}

void DeviceWork::ReleaseWaits() {
  link_.segment().host().streams_released = true;
  const std::lock_guard lock(windows_mutex_);
  for (const auto& [segment, window] : windows_) {
    if (const auto mapped = segment.lock()) ReleaseWaitsOn(window);
  }
}

// A program that waits for the GPU inside the driver, as cudaFree does, can block every other call
// to the driver. So this thread only writes to the counters in host memory.
void DeviceWork::ReleaseWaitsAtTheEnd(const std::stop_token& stop) {
  for (; !stop.stop_requested(); std::this_thread::sleep_for(std::chrono::milliseconds(20))) {
    if (link_.HasEnded()) ReleaseWaits();
  }
}

void DeviceWork::Drain() {
  if (!in_use()) return;
  waiting_.clear();
  while (queued_ && gpu_->Busy()) {
    ReleaseWaits();
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
  releaser_ = {};
  sets_.clear();
  removed_.clear();
  without_window_.clear();
}

}  // namespace hvd
