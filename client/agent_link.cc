#include "client/agent_link.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <thread>

#include "absl/strings/str_cat.h"
#include "platform/local_socket.h"
#include "platform/status_macros.h"

namespace hvd {
namespace {

constexpr int kListenFd = 3;

// Gives the program `passed` as its descriptor `as`, and waits for it to return.
absl::Status RunAgentProgram(std::vector<const char*> arguments, const Fd& passed, int as) {
  const char* chosen = std::getenv("HVD_AGENT");
  const std::string path =
      chosen ? chosen : FolderOf(reinterpret_cast<void*>(&RunAgentProgram)) + "/../bin/hvd-agent";
  arguments.insert(arguments.begin(), path.c_str());
  arguments.push_back(nullptr);

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, passed.get(), as);
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  pid_t pid = 0;
  const int error = posix_spawn(&pid, path.c_str(), &actions, nullptr,
                                const_cast<char**>(arguments.data()), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) return SystemError("can't start " + path, error);
  int status = 0;
  TEMP_FAILURE_RETRY(waitpid(pid, &status, 0));
  if (status != 0) return absl::UnavailableError(path + " failed at its start");
  return absl::OkStatus();
}

// Binding the name elects the rank that starts the agent. It connects first, so that the agent
// never finds itself without a rank.
absl::StatusOr<Fd> ConnectOrStart(const std::string& name) {
  absl::StatusOr<Fd> socket = ConnectLocal(name);
  if (!absl::IsNotFound(socket.status())) return socket;
  HVD_ASSIGN_OR_RETURN(const Fd listener, ListenLocal(name));
  HVD_ASSIGN_OR_RETURN(Fd connected, ConnectLocal(name));
  HVD_RETURN_IF_ERROR(RunAgentProgram({"--listen-fd", "3"}, listener, kListenFd));
  return connected;
}

absl::StatusOr<Fd> Connect(const Hello& hello) {
  const std::string name = AgentSocketName(
      hello.subset.empty() ? hello.job : hello.job + "/" + hello.subset, hello.host);
  absl::StatusOr<Fd> socket = ConnectOrStart(name);
  // The winner of the election may be between its bind() and its listen().
  for (int tries = 0; absl::IsAlreadyExists(socket.status()) && tries < 2000; ++tries) {
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
    socket = ConnectOrStart(name);
  }
  if (socket.ok()) HVD_RETURN_IF_ERROR(TrustedPeer(*socket).status());
  return socket;
}

hvd_topology TopologyOf(const Welcome& welcome) {
  const std::vector<int>& hosts = welcome.host_of_rank;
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

AgentLink::AgentLink(std::string host, Fd socket, Welcome welcome)
    : host_(std::move(host)),
      socket_(std::move(socket)),
      welcome_(std::move(welcome)),
      topology_(TopologyOf(welcome_)),
      agent_(welcome_.agent_pid) {}

absl::StatusOr<std::unique_ptr<AgentLink>> AgentLink::Join(
    const Hello& hello, const std::function<bool()>& interrupted) {
  Fd socket;
  absl::StatusOr<Packet> packet;
  // An elastic job replaces an agent that dies.
  for (int tries = hello.elastic ? 20 : 1; tries > 0 && !packet.ok(); --tries) {
    HVD_ASSIGN_OR_RETURN(socket, Connect(hello));
    const absl::Status sent = SendPacket(socket, wire::Encode(hello));
    if (absl::IsInvalidArgument(sent)) return sent;
    while (!WaitReadable(socket, 100)) {
      if (interrupted()) return absl::AbortedError("interrupted while waiting for the other ranks");
    }
    packet = ReceivePacket(socket);
  }
  if (!packet.ok()) {
    return absl::UnavailableError(
        absl::StrCat("the agent on host ", hello.host,
                     " ended before the job had formed: ", packet.status().message()));
  }
  Welcome welcome;
  const bool whole = wire::Decode(packet->bytes, welcome);
  HVD_RETURN_IF_ERROR(welcome.outcome.status());
  if (!whole || packet->fds.size() != 2) {
    return absl::UnavailableError("the agent's welcome is malformed");
  }
  std::unique_ptr<AgentLink> link(new AgentLink(hello.host, std::move(socket), std::move(welcome)));
  HVD_ASSIGN_OR_RETURN(
      auto memory,
      SharedMemory::Map(packet->fds[0], HostSegment::Bytes(link->topology_.local_size)));
  link->segment_ = std::make_unique<HostSegment>(std::move(memory), std::move(packet->fds[1]));
  return link;
}

absl::StatusOr<Fd> AgentLink::ReceiveDescriptor() const {
  HVD_ASSIGN_OR_RETURN(Packet packet, ReceivePacket(socket_));
  if (packet.fds.size() != 1) return absl::UnavailableError("the agent sent no descriptor");
  return std::move(packet.fds[0]);
}

absl::StatusOr<std::shared_ptr<const SetSegment>> AgentLink::ReceiveSet(
    std::vector<int> ranks) const {
  const std::vector<int>& hosts = welcome_.host_of_rank;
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

absl::Status AgentLink::Ended() const {
  const HostBlock& host = segment_->host();
  const absl::string_view cause(host.cause, strnlen(host.cause, sizeof(host.cause)));
  return host.ending.load() == Ending::kShutDown ? absl::CancelledError(cause)
                                                 : absl::UnavailableError(cause);
}

void AgentLink::HangUp() const { shutdown(socket_.get(), SHUT_RDWR); }

absl::StatusOr<std::string> AskAgentProgram(const char* argument) {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC | O_NONBLOCK) != 0) return SystemError("can't make a pipe");
  const Fd from(ends[0]), to(ends[1]);
  HVD_RETURN_IF_ERROR(RunAgentProgram({argument}, to, STDOUT_FILENO));
  std::string answer(256, '\0');
  answer.resize(std::max<ssize_t>(read(from.get(), answer.data(), answer.size()), 0));
  return answer;
}

}  // namespace hvd
