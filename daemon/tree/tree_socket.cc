#include "daemon/tree/tree_socket.h"

#include <sys/socket.h>

#include "platform/status_macros.h"

namespace hvd {

absl::StatusOr<TreeSocket> TreeSocket::Open(Fd socket, const std::optional<TlsKey>& key,
                                            TlsStream::Role role) {
  TreeSocket result;
  if (key) {
    HVD_ASSIGN_OR_RETURN(result.tls_, TlsStream::Open(std::move(socket), *key, role));
  } else {
    result.plain_ = std::move(socket);
  }
  return result;
}

absl::StatusOr<size_t> TreeSocket::Write(absl::string_view bytes) {
  if (!tls_) {
    const ssize_t sent = send(plain_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (sent >= 0) return sent;
    if (errno == EAGAIN) return 0;
    return SystemError("can't send");
  }
  HVD_ASSIGN_OR_RETURN(const bool established, ShakeHands());
  if (!established) return 0;
  HVD_ASSIGN_OR_RETURN(const TlsStream::Progress progress, tls_->Write(bytes));
  return progress.bytes;
}

absl::StatusOr<size_t> TreeSocket::Read(std::span<char> room) {
  if (!tls_) {
    const ssize_t received = recv(plain_.get(), room.data(), room.size(), 0);
    if (received > 0) return received;
    if (received == 0) return absl::UnavailableError("the peer closed the connection");
    if (errno == EAGAIN) return 0;
    return SystemError("can't receive");
  }
  HVD_ASSIGN_OR_RETURN(const bool established, ShakeHands());
  if (!established) return 0;
  HVD_ASSIGN_OR_RETURN(const TlsStream::Progress progress, tls_->Read(room));
  return progress.bytes;
}

bool TreeSocket::WantsWritable(bool has_output) const {
  if (handshake_ == TlsStream::Wait::kNothing) return has_output || has_input();
  return handshake_ == TlsStream::Wait::kWritable;
}

absl::StatusOr<bool> TreeSocket::ShakeHands() {
  const absl::StatusOr<TlsStream::Wait> wait = tls_->Handshake();
  // After an error the owner must come back, for Read() to report it.
  handshake_ = wait.value_or(TlsStream::Wait::kWritable);
  HVD_RETURN_IF_ERROR(wait.status());
  return *wait == TlsStream::Wait::kNothing;
}

}  // namespace hvd
