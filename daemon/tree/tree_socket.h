#ifndef HVD_DAEMON_TREE_TREE_SOCKET_H_
#define HVD_DAEMON_TREE_TREE_SOCKET_H_

#include <optional>
#include <span>

#include "absl/status/statusor.h"
#include "platform/fd.h"
#include "platform/tls.h"

namespace hvd {

// A connection between two agents, with or without TLS. It never blocks.
class TreeSocket {
 public:
  TreeSocket() = default;
  // Without a key, bytes travel as they are.
  static absl::StatusOr<TreeSocket> Open(Fd socket, const std::optional<TlsKey>& key,
                                         TlsStream::Role role);

  int fd() const { return tls_ ? tls_->fd() : plain_.get(); }
  bool valid() const { return fd() >= 0; }

  // These return a number of bytes, which is 0 if the socket is not ready. Write() must be offered
  // again what it has not taken. The errors are TlsStream's, and the end of the stream is one.
  absl::StatusOr<size_t> Write(absl::string_view bytes);
  absl::StatusOr<size_t> Read(std::span<char> room);

  // Whether Read() has bytes that epoll does not show.
  bool has_input() const { return tls_ && tls_->has_input(); }
  // Whether the owner should be called when the socket is writable. That is also how it is brought
  // back for has_input().
  bool WantsWritable(bool has_output) const;

 private:
  // Returns whether the handshake is complete.
  absl::StatusOr<bool> ShakeHands();

  Fd plain_;
  std::optional<TlsStream> tls_;
  TlsStream::Wait handshake_ = TlsStream::Wait::kNothing;
};

}  // namespace hvd

#endif  // HVD_DAEMON_TREE_TREE_SOCKET_H_
