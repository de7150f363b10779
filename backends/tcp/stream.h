#ifndef HVD_BACKENDS_TCP_STREAM_H_
#define HVD_BACKENDS_TCP_STREAM_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "absl/status/statusor.h"
#include "platform/fd.h"
#include "platform/tls.h"

namespace hvd {

// The bytes of one connection, plain or encrypted. It never blocks. For one thread at a time.
class TcpStream {
 public:
  // The poll() events that the socket must show before a call can get further, or 0 if it is done.
  using Events = int16_t;

  // With no `key` the stream is plain.
  static absl::StatusOr<TcpStream> Open(Fd socket, const std::optional<TlsKey>& key,
                                        bool opened_here);

  int fd() const { return tls_ ? tls_->fd() : plain_.get(); }

  // Each moves what it can, and takes that off the front of `rest`. An unfinished Write() must be
  // repeated with the same `rest`.
  absl::StatusOr<Events> Write(std::span<const std::byte>& rest);
  absl::StatusOr<Events> Read(std::span<std::byte>& rest);

  // After an unfinished Read(): the socket need not count as readable until about `bytes` more have
  // come. On a slow link, that saves a wake-up for every few packets.
  void WakeAfter(size_t bytes);

 private:
  TcpStream() = default;

  Fd plain_;
  std::optional<TlsStream> tls_;
  int low_water_ = 1;
};

}  // namespace hvd

#endif  // HVD_BACKENDS_TCP_STREAM_H_
