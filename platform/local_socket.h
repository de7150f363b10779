// The Unix sockets between ranks and their agent. They keep message borders and leave no file.
#ifndef HVD_PLATFORM_LOCAL_SOCKET_H_
#define HVD_PLATFORM_LOCAL_SOCKET_H_

#include <sys/socket.h>
#include <sys/types.h>

#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "platform/fd.h"

namespace hvd {

// The abstract name of the agent that serves this user's `job` on `host`.
std::string AgentSocketName(absl::string_view job, absl::string_view host);

// A name is abstract unless it starts with a slash.
// kAlreadyExists if another socket is bound to the name. The descriptor is closed on exec.
absl::StatusOr<Fd> ListenLocal(const std::string& name);
// kNotFound if no socket is bound to the name.
absl::StatusOr<Fd> ConnectLocal(const std::string& name, bool blocking = true);

absl::StatusOr<ucred> PeerOf(const Fd& socket);
// The process at the other end, or kPermissionDenied if it is another user's.
absl::StatusOr<pid_t> TrustedPeer(const Fd& socket);

// Within the kernel's default buffer for a socket, which is 208 KiB.
inline constexpr size_t kMaxPacketBytes = 192 << 10;

struct Packet {
  std::string bytes;
  std::vector<Fd> fds;
};
// Never blocks. Returns false if the kernel has no room for now: the socket's buffer is full, or
// this user has as many descriptors in flight as `ulimit -n` allows.
absl::StatusOr<bool> TrySendPacket(const Fd& socket, absl::string_view bytes,
                                   std::span<const int> fds);
// Like TrySendPacket(), but a lack of room is an error.
absl::Status SendPacket(const Fd& socket, absl::string_view bytes, std::span<const int> fds = {});
// kUnavailable once the other end has closed. Blocks if the socket does.
absl::StatusOr<Packet> ReceivePacket(const Fd& socket);

bool WaitReadable(const Fd& socket, int timeout_ms);
bool IsHungUp(const Fd& socket);

}  // namespace hvd

#endif  // HVD_PLATFORM_LOCAL_SOCKET_H_
