#include "daemon/exchange/engine_reaper.h"

#include <pthread.h>

#include <chrono>

namespace hvd {
namespace {

// Below the time after which a supervisor kills its agent.
constexpr auto kLongestWaitAtExit = std::chrono::seconds(3);

}  // namespace

EngineReaper::~EngineReaper() {
  const auto deadline = std::chrono::system_clock::now() + kLongestWaitAtExit;
  for (Teardown& teardown : teardowns_) {
    if (teardown.finished.wait_until(deadline) == std::future_status::ready) {
      teardown.thread.join();
    } else {
      teardown.thread.detach();
    }
  }
}

void EngineReaper::Add(std::unique_ptr<Engine> engine, std::shared_ptr<const GpuLibrary> library) {
  teardowns_.remove_if([](Teardown& teardown) {
    if (teardown.finished.wait_for(std::chrono::seconds(0)) != std::future_status::ready) {
      return false;
    }
    teardown.thread.join();
    return true;
  });
  std::promise<void> finished;
  Teardown& teardown = teardowns_.emplace_back();
  teardown.finished = finished.get_future();
  teardown.thread = std::thread([engine = std::move(engine), library = std::move(library),
                                 finished = std::move(finished)]() mutable {
    pthread_setname_np(pthread_self(), "hvd-teardown");
    engine.reset();
    library.reset();
    finished.set_value();
  });
}

}  // namespace hvd
