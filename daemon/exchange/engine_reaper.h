#ifndef HVD_DAEMON_EXCHANGE_ENGINE_REAPER_H_
#define HVD_DAEMON_EXCHANGE_ENGINE_REAPER_H_

#include <future>
#include <list>
#include <memory>
#include <thread>

#include "daemon/exchange/engine.h"

namespace hvd {

// Destroys the engines of ended generations, each on a thread of its own. Aborting NCCL can take
// seconds, and an event loop that waited for it would look like a silent host.
class EngineReaper {
 public:
  EngineReaper() = default;
  EngineReaper(const EngineReaper&) = delete;
  EngineReaper& operator=(const EngineReaper&) = delete;
  // Waits a short while for the teardowns, and leaves those that are stuck to the process's exit.
  ~EngineReaper();

  // Never blocks. `library` is the one that the engine uses, and lives until the engine is gone.
  void Add(std::unique_ptr<Engine> engine, std::shared_ptr<const GpuLibrary> library);

 private:
  struct Teardown {
    std::future<void> finished;
    std::thread thread;
  };

  std::list<Teardown> teardowns_;
};

}  // namespace hvd

#endif  // HVD_DAEMON_EXCHANGE_ENGINE_REAPER_H_
