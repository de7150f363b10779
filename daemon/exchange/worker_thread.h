#ifndef HVD_DAEMON_EXCHANGE_WORKER_THREAD_H_
#define HVD_DAEMON_EXCHANGE_WORKER_THREAD_H_

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "platform/thread_owner.h"

namespace hvd {

// Runs jobs in order on a thread of its own, until one fails or it is stopped.
class WorkerThread {
 public:
  using Job = std::function<absl::Status()>;
  // Checks on work that runs elsewhere, such as on a GPU. While it returns true and the thread has
  // no job, it is called every few milliseconds.
  using Poll = std::function<absl::StatusOr<bool>()>;

  WorkerThread(const char* name, std::function<void(absl::Status)> on_error, Poll poll = nullptr);
  ~WorkerThread() { Join(); }

  void Add(Job job);
  // Drops the jobs that wait. The running job should check stopping() and return.
  void Stop();
  bool stopping() const { return stopping_.load(); }
  void Join();
  // State that only the jobs may touch checks its callers with this.
  const ThreadOwner& owner() const { return owner_; }

 private:
  absl::Status Run();

  const Poll poll_;
  ThreadOwner owner_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Job> jobs_;
  std::atomic<bool> stopping_{false};
  std::thread thread_;
};

}  // namespace hvd

#endif  // HVD_DAEMON_EXCHANGE_WORKER_THREAD_H_
