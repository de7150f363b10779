#ifndef HVD_CLIENT_RUNTIME_BACKGROUND_THREAD_H_
#define HVD_CLIENT_RUNTIME_BACKGROUND_THREAD_H_

#include <pthread.h>

#include <csignal>
#include <system_error>
#include <thread>
#include <utility>

#include "absl/status/statusor.h"
#include "platform/fd.h"

namespace hvd {

// Starts a thread of libhvd's. It blocks all signals, which are meant for the program's own
// threads.
absl::StatusOr<std::jthread> StartBackgroundThread(auto run) {
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  absl::StatusOr<std::jthread> thread;
  try {
    thread = std::jthread(std::move(run));
  } catch (const std::system_error& error) {
    thread = SystemError("libhvd can't start a thread", error.code().value());
  }
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  return thread;
}

}  // namespace hvd

#endif  // HVD_CLIENT_RUNTIME_BACKGROUND_THREAD_H_
