// The standing agent of a host. It registers the host, vouches for its users to the rendezvous, and
// starts their jobs' agents. A job's agent does not depend on it once it runs.
#include <sys/stat.h>

#include <atomic>
#include <climits>
#include <csignal>
#include <filesystem>
#include <list>
#include <thread>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "daemon/node/services.h"
#include "daemon/node/systemd.h"
#include "daemon/node/user_process.h"
#include "platform/crypto.h"
#include "platform/local_socket.h"
#include "platform/settings.h"
#include "platform/status_macros.h"
#include "rendezvous/cluster_client.h"
#include "rendezvous/credentials.h"
#include "rendezvous/status/endpoints.h"
#include "rendezvous/status/metrics.h"
#include "rendezvous/status/sockets.h"
#include "rendezvous/wire.h"

namespace hvd {
namespace {

constexpr int kRequestTimeoutMs = 10'000;
constexpr int kMaxCallsPerUser = 512;
constexpr size_t kMaxJobBytes = 1024;

struct NodeConfig {
  NodeEntry entry;
  Endpoint rendezvous;  // Has no host on a node that stands alone.
  std::string node_pem;
  std::string user_pem;
};

int CountGpus() {
  std::error_code ignored;
  const std::filesystem::directory_iterator gpus("/proc/driver/nvidia/gpus", ignored);
  return static_cast<int>(std::distance(begin(gpus), end(gpus)));
}

absl::StatusOr<NodeConfig> ReadNodeConfig() {
  NodeConfig config{.entry = {Setting("HVD_NODE_NAME", MachineName()), std::max(CountGpus(), 1)}};
  if (!Setting("HVD_SLOTS").empty()) {
    HVD_ASSIGN_OR_RETURN(config.entry.slots, NumberSetting("HVD_SLOTS", 0, 1 << 20));
  }
  HVD_ASSIGN_OR_RETURN(config.rendezvous, Endpoint::Parse(Setting("HVD_RENDEZVOUS"), kClusterPort));
  HVD_ASSIGN_OR_RETURN(config.node_pem, ReadCredentials(kNodeRole));
  HVD_ASSIGN_OR_RETURN(config.user_pem, ReadCredentials(kUserRole));
  return config;
}

absl::StatusOr<Fd> ListenForRanks() {
  if (Fd passed = ActivatedSocket(); passed.valid()) return passed;
  const std::filesystem::path path =
      std::filesystem::absolute(Setting("HVD_NODE_SOCKET", kNodeSocket));
  if (ConnectLocal(path).ok()) {
    return absl::AlreadyExistsError("another node agent listens on " + path.string());
  }
  std::error_code ignored;
  std::filesystem::create_directories(path.parent_path(), ignored);
  if (std::filesystem::is_socket(path, ignored)) unlink(path.c_str());
  HVD_ASSIGN_OR_RETURN(Fd listener, ListenLocal(path));
  chmod(path.c_str(), 0666);
  return listener;
}

void KeepRegistered(const NodeConfig& config, const Fd& termination) {
  constexpr int kPeriodMs = std::chrono::milliseconds(rendezvous::kHeartbeatPeriod).count();
  const std::string target = config.rendezvous.ToString();
  std::optional<ClusterClient> cluster;
  std::optional<absl::StatusCode> last;
  do {
    NodeEntry entry = config.entry;
    entry.jobs = CountJobs();
    if (!cluster) cluster.emplace(target, config.node_pem);
    const absl::Status status = cluster->Register(entry);
    if (!status.ok()) cluster.reset();
    if (std::exchange(last, status.code()) == status.code()) continue;
    Journal(status.ok() ? LOG_INFO : LOG_WARNING,
            status.ok() ? "registered with the rendezvous at " + target : status.message());
  } while (!WaitReadable(termination, kPeriodMs));
}

absl::StatusOr<Ticket> Issue(const NodeConfig& config, uid_t uid, const TicketRequest& request) {
  if (request.job.size() > kMaxJobBytes) {
    return absl::InvalidArgumentError(absl::StrCat("HVD_JOB_ID exceeds ", kMaxJobBytes, " bytes"));
  }
  // The id can't be foreseen, so nobody can take the name of the job's socket beforehand.
  const std::string key = Credentials(config.node_pem).key;
  const std::string seal = Prove(key, absl::StrCat("job ", uid, " ", request.job));
  Ticket ticket{.job = absl::StrCat(request.job, "@", seal.substr(0, 16)),
                .token = Prove(key, absl::StrCat("token ", seal, " ", request.token))};
  if (!request.needs_rendezvous || config.rendezvous.host.empty()) return ticket;
  HVD_RETURN_IF_ERROR(ClusterClient(config.rendezvous.ToString(), config.node_pem)
                          .OpenJob(uid, ticket.job, ticket.token));
  ticket.rendezvous_host = config.rendezvous.host;
  ticket.rendezvous_port = config.rendezvous.port;
  ticket.credentials = config.user_pem;
  return ticket;
}

absl::StatusOr<Ticket> Answer(const NodeConfig& config, uid_t uid, const Fd& caller) {
  if (!WaitReadable(caller, kRequestTimeoutMs)) return absl::UnavailableError("no request came");
  HVD_ASSIGN_OR_RETURN(const Packet packet, ReceivePacket(caller));
  NodeRequest request;
  const bool whole = wire::Decode(packet.bytes, request);
  if (request.protocol != kProtocolVersion || request.version != kVersion) {
    return absl::FailedPreconditionError(
        absl::StrCat("it runs hvd ", kVersion, " and this process has hvd ",
                     Printable(request.version.substr(0, 40)),
                     "; install the same version, or set HVD_NODE_SOCKET=none to do without it"));
  }
  const auto* start = std::get_if<AgentRequest>(&request.body);
  if (!whole || packet.fds.size() != (start ? 2 : 0)) {
    return absl::InvalidArgumentError("the request is malformed");
  }
  if (start == nullptr) return Issue(config, uid, std::get<TicketRequest>(request.body));
  HVD_RETURN_IF_ERROR(StartAgentFor(caller, *start, packet.fds[0], packet.fds[1]));
  Journal(LOG_INFO, absl::StrCat("started an agent for uid ", uid));
  return Ticket{};
}

// A thread for each caller, so that none can hold up another.
class Reception {
 public:
  explicit Reception(const NodeConfig& config) : config_(config) {}

  void Take(Fd socket) {
    calls_.remove_if([](const Call& call) { return call.done.load(); });
    const absl::StatusOr<ucred> peer = PeerOf(socket);
    if (!peer.ok() || std::ranges::count(calls_, peer->uid, &Call::uid) >= kMaxCallsPerUser) return;
    Call& call = calls_.emplace_back();
    call.uid = peer->uid;
    call.thread = std::jthread([this, &call, socket = std::move(socket)] {
      const absl::StatusOr<Ticket> ticket = Answer(config_, call.uid, socket);
      if (!ticket.ok() && !absl::IsUnimplemented(ticket.status())) {
        Journal(LOG_NOTICE,
                absl::StrCat("refused uid ", call.uid, ": ", ticket.status().message()));
      }
      const NodeReply reply{Outcome::Of(ticket.status()), ticket.value_or(Ticket{})};
      SendPacket(socket, wire::Encode(reply)).IgnoreError();
      call.done = true;
    });
  }

 private:
  struct Call {
    uid_t uid = 0;
    std::atomic<bool> done = false;
    std::jthread thread;
  };

  const NodeConfig& config_;
  std::list<Call> calls_;
};

}  // namespace

absl::Status ServeNode() {
  const Fd termination = CatchTermination();
  signal(SIGCHLD, SIG_IGN);
  HVD_ASSIGN_OR_RETURN(const NodeConfig config, ReadNodeConfig());
  HVD_ASSIGN_OR_RETURN(const Fd listener, ListenForRanks());
  HVD_ASSIGN_OR_RETURN(const auto endpoints, Endpoints::Open(Setting("HVD_HEALTH_ADDRESS"),
                                                             Setting("HVD_METRICS_ADDRESS"), [] {
                                                               return FormatMetrics(SurveyJobs());
                                                             }));
  std::jthread registration;
  if (!config.rendezvous.host.empty()) {
    registration = std::jthread([&] { KeepRegistered(config, termination); });
  }
  Journal(LOG_INFO, absl::StrCat("the node agent of hvd ", kVersion, " is ready"));
  Reception reception(config);
  AcceptUntilTerminated(listener, termination, 0,
                        [&](Fd socket) { reception.Take(std::move(socket)); });
  return absl::OkStatus();
}

}  // namespace hvd
