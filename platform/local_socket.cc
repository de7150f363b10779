#include "platform/local_socket.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <cstring>

#include "absl/strings/str_cat.h"
#include "platform/status_macros.h"

namespace hvd {
namespace {

constexpr size_t kMaxFds = 4;

struct Address {
  explicit Address(const std::string& name) {
    const size_t start = name.starts_with('/') ? 0 : 1;
    const size_t copied = name.copy(&raw.sun_path[start], sizeof(raw.sun_path) - 1);
    length = offsetof(sockaddr_un, sun_path) + start + copied;
  }
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&raw); }

  sockaddr_un raw{.sun_family = AF_UNIX, .sun_path = {}};
  socklen_t length;
};

struct alignas(cmsghdr) FdBuffer {
  char bytes[CMSG_SPACE(kMaxFds * sizeof(int))] = {};
};

Fd NewSocket(int flags = 0) {
  return Fd(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | flags, 0));
}

}  // namespace

std::string AgentSocketName(absl::string_view job, absl::string_view host) {
  // FNV-1a, because the name must be short and the same in every process.
  uint64_t hash = 0xcbf29ce484222325;
  for (const char letter : absl::StrCat(job.size(), ":", job, host)) {
    hash = (hash ^ static_cast<uint8_t>(letter)) * 0x100000001b3;
  }
  return absl::StrCat("hvd/", geteuid(), "/", absl::Hex(hash, absl::kZeroPad16));
}

absl::StatusOr<Fd> ListenLocal(const std::string& name) {
  const Address address(name);
  Fd fd = NewSocket();
  if (fd.valid() && bind(fd.get(), address.get(), address.length) == 0 &&
      listen(fd.get(), SOMAXCONN) == 0) {
    return fd;
  }
  if (errno == EADDRINUSE) return absl::AlreadyExistsError("@" + name + " is in use");
  return SystemError("can't listen for ranks");
}

absl::StatusOr<Fd> ConnectLocal(const std::string& name, bool blocking) {
  const Address address(name);
  Fd fd = NewSocket(blocking ? 0 : SOCK_NONBLOCK);
  if (fd.valid() && TEMP_FAILURE_RETRY(connect(fd.get(), address.get(), address.length)) == 0) {
    return fd;
  }
  if (errno == ECONNREFUSED || errno == ENOENT) {
    return absl::NotFoundError("no agent listens on " + name);
  }
  return SystemError("can't connect to the agent");
}

absl::StatusOr<ucred> PeerOf(const Fd& socket) {
  ucred peer{};
  socklen_t length = sizeof(peer);
  if (getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &length) != 0) {
    return SystemError("can't identify the peer");
  }
  return peer;
}

absl::StatusOr<pid_t> TrustedPeer(const Fd& socket) {
  HVD_ASSIGN_OR_RETURN(const ucred peer, PeerOf(socket));
  if (peer.uid != geteuid()) {
    return absl::PermissionDeniedError(absl::StrCat("the other end of the agent's socket has uid ",
                                                    peer.uid, ", not ", geteuid()));
  }
  return peer.pid;
}

absl::StatusOr<bool> TrySendPacket(const Fd& socket, absl::string_view bytes,
                                   std::span<const int> fds) {
  if (bytes.size() > kMaxPacketBytes || fds.size() > kMaxFds) {
    return absl::InvalidArgumentError(absl::StrCat(
        "a handshake of ", bytes.size(), " bytes exceeds the limit of ", kMaxPacketBytes));
  }
  iovec data{const_cast<char*>(bytes.data()), bytes.size()};
  FdBuffer control;
  msghdr message{};
  message.msg_iov = &data;
  message.msg_iovlen = 1;
  if (!fds.empty()) {
    message.msg_control = &control;
    message.msg_controllen = CMSG_SPACE(fds.size_bytes());
    cmsghdr* header = CMSG_FIRSTHDR(&message);
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    header->cmsg_len = CMSG_LEN(fds.size_bytes());
    std::memcpy(CMSG_DATA(header), fds.data(), fds.size_bytes());
  }
  if (sendmsg(socket.get(), &message, MSG_NOSIGNAL | MSG_DONTWAIT) >= 0) return true;
  if (errno == EAGAIN || errno == ETOOMANYREFS) return false;
  if (errno == EMSGSIZE) {
    return absl::InvalidArgumentError(absl::StrCat(
        "a handshake of ", bytes.size(), " bytes exceeds this host's net.core.wmem_default"));
  }
  return SystemError("can't write to the agent's socket");
}

absl::Status SendPacket(const Fd& socket, absl::string_view bytes, std::span<const int> fds) {
  HVD_ASSIGN_OR_RETURN(const bool sent, TrySendPacket(socket, bytes, fds));
  return sent ? absl::OkStatus() : SystemError("can't write to the agent's socket");
}

absl::StatusOr<Packet> ReceivePacket(const Fd& socket) {
  Packet packet;
  packet.bytes.resize(kMaxPacketBytes);
  iovec data{packet.bytes.data(), packet.bytes.size()};
  FdBuffer control;
  msghdr message{};
  message.msg_iov = &data;
  message.msg_iovlen = 1;
  message.msg_control = &control;
  message.msg_controllen = sizeof(control);
  const ssize_t received = TEMP_FAILURE_RETRY(recvmsg(socket.get(), &message, MSG_CMSG_CLOEXEC));
  if (received < 0) return SystemError("can't read from the agent's socket");
  if (const cmsghdr* header = CMSG_FIRSTHDR(&message); header && header->cmsg_type == SCM_RIGHTS) {
    for (size_t at = 0; CMSG_LEN(at) < header->cmsg_len; at += sizeof(int)) {
      int fd = -1;
      std::memcpy(&fd, CMSG_DATA(header) + at, sizeof(fd));
      packet.fds.emplace_back(fd);
    }
  }
  if (received == 0) return absl::UnavailableError("the agent's socket was closed");
  if (message.msg_flags & MSG_CTRUNC) return SystemError("can't receive shared memory", EMFILE);
  packet.bytes.resize(received);
  return packet;
}

bool WaitReadable(const Fd& socket, int timeout_ms) {
  pollfd request{socket.get(), POLLIN, 0};
  return poll(&request, 1, timeout_ms) > 0;
}

bool IsHungUp(const Fd& socket) {
  pollfd request{socket.get(), POLLRDHUP, 0};
  return poll(&request, 1, 0) > 0;
}

}  // namespace hvd
