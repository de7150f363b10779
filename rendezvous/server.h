// Serves the rendezvous of any number of jobs.
#ifndef HVD_RENDEZVOUS_SERVER_H_
#define HVD_RENDEZVOUS_SERVER_H_

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "rendezvous/job.h"

namespace grpc {
class ServerBuilder;
}

namespace hvd {

struct ServedJob {
  std::string id;
  std::string token;
  rendezvous::Policy policy;
  // Optional. Called one at a time, from any thread; it must not block or call the server.
  std::function<void(rendezvous::News)> on_news;
  // The user for whom a standing rendezvous serves it. Such a job may be added again and again. It
  // starts afresh whenever its last agent has gone, and is forgotten after a while.
  std::optional<uint32_t> owner;
};

// Thread-safe. The destructor waits briefly for queued messages to be sent.
class RendezvousServer {
 public:
  // `address` is numeric; "::" is every address of either family. Port 0 picks a free one.
  // The job `first` is added before the server listens, so that no agent finds it missing. The
  // port takes plain connections, and those with TLS from that job's token.
  static absl::StatusOr<std::unique_ptr<RendezvousServer>> Start(const std::string& address,
                                                                 int port, ServedJob first);
  // A server that does not listen yet.
  static std::unique_ptr<RendezvousServer> Create();
  virtual ~RendezvousServer() = default;

  // Call it once. `add_ports` may add services too. `where` names the address in an error.
  virtual absl::Status Listen(const std::string& where,
                              const std::function<void(grpc::ServerBuilder&)>& add_ports) = 0;
  // Whether any agent is connected, and not silent.
  virtual bool InUse() = 0;
  virtual int port() const = 0;
  virtual absl::Status AddJob(ServedJob job) = 0;
  // How a launcher changes its roster. Does nothing for an unknown job.
  virtual void Edit(const std::string& job,
                    const std::function<void(rendezvous::Job&, rendezvous::Actions&)>& edit) = 0;
};

}  // namespace hvd

#endif  // HVD_RENDEZVOUS_SERVER_H_
