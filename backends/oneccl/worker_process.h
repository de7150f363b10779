#ifndef HVD_BACKENDS_ONECCL_WORKER_PROCESS_H_
#define HVD_BACKENDS_ONECCL_WORKER_PROCESS_H_

#include <sys/types.h>

#include <atomic>
#include <memory>
#include <string>

#include "backends/oneccl/backend.h"
#include "backends/oneccl/protocol.h"
#include "platform/fd.h"
#include "platform/shared_memory.h"

namespace hvd::oneccl {

// The agent's end of an hvd-oneccl process. Only Abort() is thread-safe.
class WorkerProcess {
 public:
  static absl::StatusOr<std::unique_ptr<WorkerProcess>> Start(const OneCclOptions& options,
                                                              KeyValueStore& store);
  WorkerProcess(pid_t pid, Fd socket, KeyValueStore& store)
      : pid_(pid), socket_(std::move(socket)), store_(store) {}
  ~WorkerProcess();

  // The shared segment, with at least so many bytes. Its contents are lost if it has to grow.
  absl::StatusOr<std::byte*> Segment(int64_t bytes);
  // While it waits, it serves the worker's requests to the store, under keys that start with
  // `prefix`.
  absl::Status Call(Command command, const std::string& prefix);
  absl::Status Health() const;
  void Abort();

 private:
  absl::Status Converse(Command command, const std::string& prefix);

  const pid_t pid_;
  const Fd socket_;
  KeyValueStore& store_;
  std::shared_ptr<SharedMemory> segment_;
  bool segment_is_new_ = false;
  absl::Status failure_;
  std::atomic<bool> aborted_ = false;
};

}  // namespace hvd::oneccl

#endif  // HVD_BACKENDS_ONECCL_WORKER_PROCESS_H_
