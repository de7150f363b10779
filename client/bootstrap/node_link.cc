#include "client/bootstrap/node_link.h"

#include <array>
#include <filesystem>
#include <span>

#include "absl/strings/str_cat.h"
#include "platform/local_socket.h"
#include "platform/settings.h"
#include "platform/status_macros.h"

namespace hvd {
namespace {

constexpr int kReplySeconds = 30;

absl::StatusOr<Ticket> Ask(const NodeRequest& request, std::span<const int> fds) {
  const std::string path = Setting("HVD_NODE_SOCKET", kNodeSocket);
  // Any user could bind an abstract name, so only a path is trusted.
  if (!path.starts_with('/')) return absl::NotFoundError("no node agent is wanted");
  const auto failure = [&](absl::string_view what) {
    return absl::UnavailableError(absl::StrCat("the node agent at ", path, " ", what));
  };
  HVD_ASSIGN_OR_RETURN(const Fd socket, ConnectLocal(path));
  HVD_RETURN_IF_ERROR(SendPacket(socket, wire::Encode(request), fds));
  // Many short waits, since a signal cuts a wait short.
  for (int waits = 0; !WaitReadable(socket, 100); ++waits) {
    if (waits > 10 * kReplySeconds) return failure("does not answer; see journalctl -u hvd-agent");
  }
  const absl::StatusOr<Packet> packet = ReceivePacket(socket);
  if (!packet.ok()) return failure("hung up; see journalctl -u hvd-agent");
  NodeReply reply;
  const bool whole = wire::Decode(packet->bytes, reply);
  const absl::Status outcome = reply.outcome.status();
  if (absl::IsUnimplemented(outcome)) return absl::NotFoundError(outcome.message());
  if (!outcome.ok()) return failure(absl::StrCat("refused: ", outcome.message()));
  if (!whole) return failure("gave a malformed reply");
  return reply.ticket;
}

}  // namespace

absl::StatusOr<Ticket> AskNodeForTicket(TicketRequest request) {
  return Ask({.body = std::move(request)}, {});
}

absl::Status AskNodeForAgent(const Hello& hello, const Fd& listener) {
  std::error_code ignored;
  AgentRequest request{std::filesystem::current_path(ignored), hello.variables};
  return Ask({.body = std::move(request)}, std::array{listener.get(), STDERR_FILENO}).status();
}

}  // namespace hvd
