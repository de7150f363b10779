#include "daemon/exchange/worker_thread.h"

#include <pthread.h>

#include "platform/status_macros.h"

namespace hvd {

WorkerThread::WorkerThread(const char* name, std::function<void(absl::Status)> on_error, Poll poll)
    : poll_(std::move(poll)), thread_([this, name, on_error = std::move(on_error)] {
        pthread_setname_np(pthread_self(), name);
        if (absl::Status status = Run(); !status.ok() && !stopping()) on_error(std::move(status));
      }) {}

void WorkerThread::Add(Job job) {
  {
    const std::lock_guard lock(mutex_);
    jobs_.push_back(std::move(job));
  }
  changed_.notify_one();
}

void WorkerThread::Stop() {
  const std::lock_guard lock(mutex_);
  stopping_ = true;
  changed_.notify_one();
}

void WorkerThread::Join() {
  Stop();
  if (thread_.joinable()) thread_.join();
}

absl::Status WorkerThread::Run() {
  owner_.Check();
  const auto has_news = [&] { return stopping() || !jobs_.empty(); };
  for (bool polling = false;;) {
    std::unique_lock lock(mutex_);
    if (polling) {
      changed_.wait_for(lock, std::chrono::milliseconds(20), has_news);
    } else {
      changed_.wait(lock, has_news);
    }
    if (stopping()) return absl::OkStatus();
    if (jobs_.empty()) {
      lock.unlock();
      HVD_ASSIGN_OR_RETURN(polling, poll_());
      continue;
    }
    const Job job = std::move(jobs_.front());
    jobs_.pop_front();
    lock.unlock();
    HVD_RETURN_IF_ERROR(job());
    polling = poll_ != nullptr;
  }
}

}  // namespace hvd
