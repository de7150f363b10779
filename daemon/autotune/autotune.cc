#include "daemon/autotune/autotune.h"

#include "absl/hash/hash.h"
#include "absl/strings/str_cat.h"
#include "platform/fd.h"
#include "platform/timer.h"

namespace hvd {

absl::StatusOr<std::unique_ptr<Autotune>> Autotune::Start(const TunerOptions& options,
                                                          const std::string& log_path,
                                                          Scheduler& scheduler, const Log& log) {
  std::unique_ptr<Autotune> self(new Autotune(options, scheduler, log));
  if (!log_path.empty()) {
    self->csv_.open(log_path);
    if (!(self->csv_ << Tuner::kLogHeader << std::flush)) {
      return absl::InvalidArgumentError(
          SystemError("Can't write the autotuner's log " + log_path).message());
    }
  }
  self->Apply();
  return self;
}

void Autotune::Apply() {
  const Tuning& tuning = tuner_.current();
  scheduler_.set_fusion_bytes(tuning[kFusionBytes]);
  scheduler_.set_pace({tuning[kChunkBytes], tuning[kTreeThresholdBytes]});
}

void Autotune::Scheduled(const Batch& batch) {
  if (done()) return;
  const int64_t now = SteadyNanos();
  for (const Item& item : batch.items) {
    const Request& request = *item.request;
    const int64_t bytes = request.signature.bytes();
    // One without a name is known by its size.
    const absl::string_view name = request.recurs ? request.name : absl::string_view();
    const auto lines = tuner_.Scheduled(absl::HashOf(request.set, name, bytes), bytes, now);
    if (!lines) continue;
    csv_ << *lines << std::flush;
    Apply();
  }
  if (!done()) return;
  const Tuning& best = tuner_.current();
  log_.Write(LogLevel::kInfo,
             absl::StrCat("autotuning has chosen HOROVOD_FUSION_THRESHOLD=", best[kFusionBytes],
                          " HVD_CHUNK_BYTES=", best[kChunkBytes],
                          " HVD_TREE_THRESHOLD_BYTES=", best[kTreeThresholdBytes]));
}

}  // namespace hvd
