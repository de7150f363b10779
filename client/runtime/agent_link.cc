#include "client/runtime/agent_link.h"

#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <thread>

#include "absl/strings/str_cat.h"
#include "client/bootstrap/agent_program.h"
#include "client/bootstrap/node_link.h"
#include "client/bootstrap/patience.h"
#include "platform/local_socket.h"
#include "platform/status_macros.h"
#include "window/host_table.h"

namespace hvd {
namespace {

// The first rank to bind the socket's name starts the agent. That rank connects before it does,
// since an agent with no rank exits.
absl::StatusOr<Fd> ConnectOrStart(const std::string& name, const Hello& hello) {
  absl::StatusOr<Fd> socket = ConnectLocal(name);
  if (!absl::IsNotFound(socket.status())) return socket;
  HVD_ASSIGN_OR_RETURN(const Fd listener, ListenLocal(name));
  HVD_ASSIGN_OR_RETURN(Fd connected, ConnectLocal(name));
  // Merely importing some libraries makes a job of one rank, which must not depend on the node.
  absl::Status started =
      hello.size > 1 ? AskNodeForAgent(hello, listener) : absl::NotFoundError("");
  if (absl::IsNotFound(started)) started = StartAgent(listener);
  HVD_RETURN_IF_ERROR(started);
  return connected;
}

absl::StatusOr<Fd> Connect(const Hello& hello) {
  const std::string name = AgentSocketName(
      hello.subset.empty() ? hello.job : hello.job + "/" + hello.subset, hello.host);
  absl::StatusOr<Fd> socket = ConnectOrStart(name, hello);
  // Another rank may have bound the name, and not yet be listening.
  for (int tries = 0; absl::IsAlreadyExists(socket.status()) && tries < 2000; ++tries) {
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
    socket = ConnectOrStart(name, hello);
  }
  if (socket.ok()) HVD_RETURN_IF_ERROR(TrustedPeer(*socket).status());
  return socket;
}

hvd_topology TopologyOf(const Welcome& welcome, const std::vector<int>& hosts) {
  const int host = hosts[welcome.rank];
  std::vector<int> sizes(std::ranges::max(hosts) + 1);
  for (const int each : hosts) ++sizes[each];
  const auto local_rank = std::count(hosts.begin(), hosts.begin() + welcome.rank, host);
  const auto has_local_rank = [&](int size) { return size > local_rank; };
  return {
      .rank = welcome.rank,
      .size = static_cast<int>(hosts.size()),
      .local_rank = static_cast<int>(local_rank),
      .local_size = sizes[host],
      .cross_rank =
          static_cast<int>(std::count_if(sizes.begin(), sizes.begin() + host, has_local_rank)),
      .cross_size = static_cast<int>(std::ranges::count_if(sizes, has_local_rank)),
      .is_homogeneous = std::ranges::min(sizes) == std::ranges::max(sizes),
      .host_count = static_cast<int>(sizes.size()),
      .generation = welcome.generation,
  };
}

}  // namespace

AgentLink::AgentLink(std::string host, Fd socket, Welcome welcome, std::vector<int> host_of_rank)
    : host_(std::move(host)),
      socket_(std::move(socket)),
      welcome_(std::move(welcome)),
      host_of_rank_(std::move(host_of_rank)),
      topology_(TopologyOf(welcome_, host_of_rank_)),
      agent_(welcome_.agent_pid) {}

absl::StatusOr<std::unique_ptr<AgentLink>> AgentLink::Join(
    const Hello& hello, const std::function<bool()>& interrupted) {
  Patience patience(interrupted);
  Fd socket;
  absl::StatusOr<Packet> packet;
  // An elastic job replaces an agent that dies.
  for (int tries = hello.elastic ? 20 : 1; tries > 0 && !packet.ok(); --tries) {
    HVD_ASSIGN_OR_RETURN(socket, Connect(hello));
    const absl::Status sent = SendPacket(socket, wire::Encode(hello));
    if (absl::IsInvalidArgument(sent)) return sent;
    while (!WaitReadable(socket, 100)) {
      HVD_RETURN_IF_ERROR(
          patience.Check(absl::StrCat("all ", hello.size, " ranks to call init()"),
                         "If they have, set HVD_JOB_ID to one name for all of them."));
    }
    packet = ReceivePacket(socket);
  }
  if (!packet.ok()) {
    if (!IsHungUp(socket)) return packet.status();
    return absl::UnavailableError(
        absl::StrCat("the agent on host ", hello.host,
                     " ended before the job had formed: ", packet.status().message()));
  }
  Welcome welcome;
  const bool whole = wire::Decode(packet->bytes, welcome);
  HVD_RETURN_IF_ERROR(welcome.outcome.status());
  if (!whole || packet->fds.size() != 3) {
    return absl::UnavailableError("the agent's welcome is malformed");
  }
  HVD_ASSIGN_OR_RETURN(std::vector<int> hosts, ReadHostTable(packet->fds[2], welcome.size));
  std::unique_ptr<AgentLink> link(
      new AgentLink(hello.host, std::move(socket), std::move(welcome), std::move(hosts)));
  HVD_ASSIGN_OR_RETURN(
      auto memory,
      SharedMemory::Map(packet->fds[0], HostSegment::Bytes(link->topology_.local_size)));
  link->segment_ = std::make_unique<HostSegment>(std::move(memory), std::move(packet->fds[1]));
  link->AcknowledgePacket();
  return link;
}

void AgentLink::AcknowledgePacket() const {
  own_block().packets_taken.fetch_add(1);
  RaiseSignal(segment_->agent_signal());
}

absl::StatusOr<Fd> AgentLink::ReceiveDescriptor() const {
  HVD_ASSIGN_OR_RETURN(Packet packet, ReceivePacket(socket_));
  AcknowledgePacket();
  if (packet.fds.size() != 1) return absl::UnavailableError("the agent sent no descriptor");
  return std::move(packet.fds[0]);
}

absl::StatusOr<std::shared_ptr<const SetSegment>> AgentLink::ReceiveSet(
    std::vector<int> ranks) const {
  const std::vector<int>& hosts = host_of_rank_;
  auto set = std::make_shared<SetSegment>(
      Placement::OnHosts(std::move(ranks), hosts, hosts[welcome_.rank]), welcome_.geometry, hosts);
  HVD_ASSIGN_OR_RETURN(const Fd descriptor, ReceiveDescriptor());
  HVD_ASSIGN_OR_RETURN(auto memory, SharedMemory::Map(descriptor, set->bytes()));
  set->Attach(std::move(memory));
  return set;
}

absl::Status AgentLink::CheckAgent() const {
  if (!IsHungUp(socket_)) return absl::OkStatus();
  const std::string end = agent_.DescribeEnd();
  return absl::UnavailableError(
      absl::StrCat("the agent on host ", host_, " ", end.empty() ? "has ended" : end));
}

bool AgentLink::HasEnded() const {
  return segment_->host().ending.load() != Ending::kNone || IsHungUp(socket_);
}

absl::Status AgentLink::Ended() const {
  const HostBlock& host = segment_->host();
  const absl::string_view cause(host.cause, strnlen(host.cause, sizeof(host.cause)));
  return host.ending.load() == Ending::kShutDown ? absl::CancelledError(cause)
                                                 : absl::UnavailableError(cause);
}

void AgentLink::HangUp() const { shutdown(socket_.get(), SHUT_RDWR); }

}  // namespace hvd
