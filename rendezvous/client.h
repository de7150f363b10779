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
#include "rendezvous/messages.h"

namespace hvd {

struct RendezvousOptions {
  // "host:port". Empty for a job of one agent, which then serves itself and listens nowhere.
  std::string target;
  std::string job;
  std::string token;
  std::string credentials;      // For TLS: see credentials.h.
  bool keyed_by_token = false;  // They are JobCredentials(), and not a standing cluster's.
  // Some ranks of a job may form a membership of their own: their ranks, as in "0,2". Empty for
  // the whole job.
  std::string subset;
  std::string host;
  std::string address;  // With `port`: where this agent listens for others.
  int port = 0;
  int connect_timeout_seconds = 30;
};

// Called one at a time, on a thread that the client owns.
struct RendezvousEvents {
  // All the workers of this generation have arrived, and have stopped waiting.
  std::function<void(Generation)> on_generation;
  // The worker will be in no generation. kNotFound means that an elastic job has retired it.
  std::function<void(int64_t worker, absl::Status reason)> on_refused;
  // The first cause that anyone reported for that generation.
  std::function<void(int64_t generation, Failure cause)> on_failure;
  // HVD_HOSTS_ADDED and HVD_HOSTS_REMOVED, for the running generation of an elastic job.
  std::function<void(int64_t generation, uint32_t updates)> on_hosts_updated;
  // The answer to a GetKey for a NameKey().
  std::function<void(int64_t generation, int host, std::string name)> on_host_name;
  // The rendezvous refused this agent, could not be reached or is gone. The last event.
  std::function<void(absl::Status)> on_lost;
};

// No method blocks. The destructor waits briefly for queued requests to be sent, and ends the
// events, so an event handler must not call it. Without a launcher, destruction also tells the
// rendezvous that this agent's workers will not come back.
class RendezvousClient {
 public:
  static absl::StatusOr<std::unique_ptr<RendezvousClient>> Connect(const RendezvousOptions& options,
                                                                   RendezvousEvents events);
  virtual ~RendezvousClient() = default;

  // messages.h explains the requests.
  virtual void Send(rendezvous::Request request) = 0;
  // The store may outlive the client.
  virtual std::unique_ptr<KeyValueStore> OpenStore(int64_t generation) = 0;
};

}  // namespace hvd

#endif  // HVD_RENDEZVOUS_CLIENT_H_
