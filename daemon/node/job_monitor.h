#ifndef HVD_DAEMON_NODE_JOB_MONITOR_H_
#define HVD_DAEMON_NODE_JOB_MONITOR_H_

#include <functional>
#include <memory>

#include "daemon/generation.h"

namespace hvd {

// Lets hvdctl and monitoring systems see this host's part of the job. Nothing that goes wrong here
// touches the job. For the event loop's thread.
class JobMonitor {
 public:
  // `snapshot` describes the latest generation, if there has been one.
  static std::unique_ptr<JobMonitor> Open(EventLoop& loop, const RendezvousOptions& access,
                                          std::function<GenerationSnapshot()> snapshot);
  virtual ~JobMonitor() = default;

  // Call it when a generation has started.
  virtual void Follow(const Generation& generation, RendezvousClient& rendezvous) = 0;
  virtual void Tick() = 0;
};

}  // namespace hvd

#endif  // HVD_DAEMON_NODE_JOB_MONITOR_H_
