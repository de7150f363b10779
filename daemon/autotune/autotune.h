#ifndef HVD_DAEMON_AUTOTUNE_AUTOTUNE_H_
#define HVD_DAEMON_AUTOTUNE_AUTOTUNE_H_

#include <fstream>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "daemon/autotune/tuner.h"
#include "daemon/log.h"
#include "daemon/negotiation/scheduler.h"

namespace hvd {

// Joins the tuner to the root's scheduler and to its log. Each batch carries the settings under
// which it was scheduled, so all hosts change settings at the same point.
class Autotune {
 public:
  // `log_path` may be empty.
  static absl::StatusOr<std::unique_ptr<Autotune>> Start(const TunerOptions& options,
                                                         const std::string& log_path,
                                                         Scheduler& scheduler, const Log& log);

  void Scheduled(const Batch& batch);
  bool done() const { return tuner_.done(); }
  int64_t chunk_bytes() const { return tuner_.current()[kChunkBytes]; }

 private:
  Autotune(const TunerOptions& options, Scheduler& scheduler, const Log& log)
      : tuner_(options), scheduler_(scheduler), log_(log) {}
  void Apply();

  Tuner tuner_;
  Scheduler& scheduler_;
  const Log& log_;
  std::ofstream csv_;
};

}  // namespace hvd

#endif  // HVD_DAEMON_AUTOTUNE_AUTOTUNE_H_
