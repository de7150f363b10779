#include "daemon/autotune/autotune.h"

#include "absl/container/flat_hash_map.h"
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
  if (done() || batch.sizes_only) return;
  const int64_t now = SteadyNanos();
  absl::flat_hash_map<int64_t, int> nameless_by_size;
  for (const Item& item : batch.items) {
    const Request& request = *item.request;
    const int64_t bytes = request.signature.bytes();
    // An unnamed collective's key is its size, and its place among those of that size in the batch.
    const uint64_t key = request.NamesItsTensors()
                             ? absl::HashOf(request.set, bytes, request.name)
                             : absl::HashOf(request.set, bytes, nameless_by_size[bytes]++);
    const auto lines = tuner_.Scheduled(key, bytes, now);
    if (!lines) continue;
    if (csv_.is_open() && !(csv_ << *lines << std::flush)) {
      log_.Write(LogLevel::kWarning,
                 absl::StrCat(SystemError("Can't write the autotuner's log").message(),
                              ". It ends here, and the job goes on"));
      csv_.close();
    }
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
