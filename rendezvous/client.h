// An agent's connection to its job's rendezvous.
#ifndef HVD_RENDEZVOUS_CLIENT_H_
#define HVD_RENDEZVOUS_CLIENT_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "proto/key_value_store.h"
#include "rendezvous/generation.h"

namespace hvd {

struct RendezvousOptions {
  // "host:port". Empty for a job of one agent, which then serves itself and listens nowhere.
  std::string target;
  std::string job;
  std::string token;
  std::string credentials;  // For a standing rendezvous: see credentials.h.
  // Some ranks of a job may form a membership of their own: their ranks, as in "0,2". Empty for
  // the whole job.
  std::string subset;
  std::string host;
  std::string address;  // With `port`: where this agent listens for others.
  int port = 0;
  int connect_timeout_seconds = 30;
};

// Called one at a time, on a thread of the client's.
struct RendezvousEvents {
  // Every worker in it has arrived, and counts as waiting no more.
  std::function<void(Generation)> on_generation;
  // The worker will be in no generation. kNotFound means that an elastic job has retired it.
  std::function<void(int64_t worker, absl::Status reason)> on_refused;
  // The first cause that anyone reported for that generation.
  std::function<void(int64_t generation, std::string cause)> on_failure;
  // HVD_HOSTS_ADDED and HVD_HOSTS_REMOVED, for the running generation of an elastic job.
  std::function<void(int64_t generation, uint32_t updates)> on_hosts_updated;
  // The rendezvous refused this agent, could not be reached or is gone. The last event.
  std::function<void(absl::Status)> on_lost;
};

// No method blocks. Destruction sends what is queued, briefly, and ends the events; it must not
// happen within one. Without a launcher it also says that this agent's workers will not come back.
class RendezvousClient {
 public:
  static absl::StatusOr<std::unique_ptr<RendezvousClient>> Connect(const RendezvousOptions& options,
                                                                   RendezvousEvents events);
  virtual ~RendezvousClient() = default;

  // The worker waits for the next generation. Unless the launcher has given the rendezvous a
  // roster, that forms when `size` workers wait.
  virtual void Arrive(int64_t worker, int size, const Variables& settings) = 0;
  // The worker waits no more. If its process has ended, `cause` says how, and is otherwise empty.
  virtual void Depart(int64_t worker, const std::string& cause) = 0;
  // `details` is text for the launcher's report, such as the last collectives of this host's ranks.
  // `cause` is empty if the generation has not failed, and `shutdown` then says who has ended it.
  virtual void ReportEnd(int64_t generation, const std::string& cause, const std::string& details,
                         const std::string& shutdown) = 0;
  // May outlive the client.
  virtual std::unique_ptr<KeyValueStore> OpenStore(int64_t generation) = 0;
};

}  // namespace hvd

#endif  // HVD_RENDEZVOUS_CLIENT_H_
