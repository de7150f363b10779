// The standing rendezvous: the list of a cluster's nodes, and the memberships of their jobs. It
// stores nothing: after a restart, nodes register again within seconds.
#include <grpcpp/grpcpp.h>
#include <grpcpp/health_check_service_interface.h>
#include <sys/socket.h>

#include <map>
#include <mutex>
#include <thread>

#include "absl/strings/str_cat.h"
#include "daemon/node/services.h"
#include "daemon/node/systemd.h"
#include "platform/settings.h"
#include "platform/status_macros.h"
#include "proto/cluster.grpc.pb.h"
#include "proto/types.h"
#include "rendezvous/acceptor.h"
#include "rendezvous/cluster_client.h"
#include "rendezvous/credentials.h"
#include "rendezvous/server.h"
#include "rendezvous/wire.h"

namespace hvd {
namespace {

using rendezvous::Clock;

constexpr auto kNodeExpiry = 10 * rendezvous::kHeartbeatPeriod;
// After a start, every node that is up has registered within this time.
constexpr auto kRollCall = 2 * rendezvous::kHeartbeatPeriod;
constexpr int kKeepaliveMs = 10'000;

grpc::Status CheckRelease(const wire::Release& release) {
  if (release.protocol() == kRpcVersion) return grpc::Status::OK;
  return {grpc::FAILED_PRECONDITION,
          rendezvous::VersionComplaint(release.protocol(), release.version())};
}

grpc::Status CheckNode(const grpc::ServerContext& context, const wire::Release& release) {
  const auto names = context.auth_context()->FindPropertyValues(GRPC_X509_CN_PROPERTY_NAME);
  if (names.size() == 1 && names[0] == kNodeRole) return CheckRelease(release);
  return {grpc::PERMISSION_DENIED, "that takes the certificate in node.pem"};
}

class Registry final : public wire::Cluster::Service {
 public:
  // Call it before the server accepts connections.
  void set_server(RendezvousServer* server) { server_ = server; }

  grpc::Status Register(grpc::ServerContext* context, const wire::Node* node,
                        wire::Done*) override {
    if (grpc::Status status = CheckNode(*context, node->release()); !status.ok()) return status;
    const std::lock_guard lock(mutex_);
    if (nodes_.insert_or_assign(node->name(), Entry{*node, Clock::now()}).second) {
      Journal(LOG_INFO, absl::StrCat("host ", node->name(), " has ", node->slots(), " slots"));
    }
    return grpc::Status::OK;
  }

  grpc::Status OpenJob(grpc::ServerContext* context, const wire::JobOpening* job,
                       wire::Done*) override {
    if (grpc::Status status = CheckNode(*context, job->release()); !status.ok()) return status;
    const absl::Status opened =
        server_->AddJob({.id = job->job(), .token = job->token(), .owner = job->uid()});
    return {static_cast<grpc::StatusCode>(opened.code()), std::string(opened.message())};
  }

  grpc::Status ListNodes(grpc::ServerContext*, const wire::NodeQuery* query,
                         wire::NodeList* list) override {
    if (grpc::Status status = CheckRelease(query->release()); !status.ok()) return status;
    std::this_thread::sleep_until(started_ + kRollCall);
    const std::lock_guard lock(mutex_);
    std::erase_if(nodes_,
                  [](const auto& it) { return Clock::now() > it.second.heard + kNodeExpiry; });
    for (const auto& [name, entry] : nodes_) *list->add_nodes() = entry.node;
    return grpc::Status::OK;
  }

 private:
  struct Entry {
    wire::Node node;
    Clock::time_point heard;
  };

  const Clock::time_point started_ = Clock::now();
  RendezvousServer* server_ = nullptr;
  std::mutex mutex_;
  std::map<std::string, Entry> nodes_;  // Guarded by mutex_.
};

}  // namespace

absl::Status ServeCluster() {
  const Fd termination = CatchTermination();
  const Fd listener = ActivatedSocket();
  HVD_ASSIGN_OR_RETURN(const std::string pem, ReadCredentials(kRendezvousRole));
  HVD_ASSIGN_OR_RETURN(Endpoint where, Endpoint::Parse(Setting("HVD_LISTEN"), kClusterPort));
  if (where.host.empty()) where.host = "::";

  Registry registry;
  std::unique_ptr<rendezvous::Acceptor> acceptor;
  grpc::EnableDefaultHealthCheckService(true);
  const std::unique_ptr<RendezvousServer> server = RendezvousServer::Create();
  registry.set_server(server.get());
  HVD_RETURN_IF_ERROR(server->Listen(where.ToString(), [&](grpc::ServerBuilder& builder) {
    builder.RegisterService(&registry);
    // A host that has lost its power must not keep its jobs' names in use.
    builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, kKeepaliveMs);
    if (!listener.valid()) {
      builder.AddListeningPort(where.ToString(), rendezvous::MutualTls(pem));
      return;
    }
    acceptor = rendezvous::AddAcceptor(builder, rendezvous::MutualTls(pem));
  }));
  Journal(LOG_INFO, absl::StrCat("the rendezvous of hvd ", kVersion, " is ready"));
  AcceptUntilTerminated(listener, termination, SOCK_NONBLOCK,
                        [&](Fd peer) { rendezvous::HandOver(listener, peer, *acceptor); });
  return absl::OkStatus();
}

}  // namespace hvd
