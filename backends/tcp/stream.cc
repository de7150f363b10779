#include "backends/tcp/stream.h"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>

#include "platform/status_macros.h"

namespace hvd {
namespace {

// Above what TLS can hold of a record that is not yet complete.
constexpr size_t kLowWaterUnit = 32 << 10;
constexpr size_t kHighestLowWater = 256 << 10;

TcpStream::Events EventsFor(TlsStream::Wait wait) {
  return wait == TlsStream::Wait::kReadable ? POLLIN : POLLOUT;
}

bool WouldBlock() { return errno == EAGAIN || errno == EINTR; }

}  // namespace

absl::StatusOr<TcpStream> TcpStream::Open(Fd socket, const std::optional<TlsKey>& key,
                                          bool opened_here) {
  TcpStream stream;
  if (key) {
    const auto role = opened_here ? TlsStream::Role::kClient : TlsStream::Role::kServer;
    HVD_ASSIGN_OR_RETURN(stream.tls_, TlsStream::Open(std::move(socket), *key, role));
  } else {
    stream.plain_ = std::move(socket);
  }
  return stream;
}

absl::StatusOr<TcpStream::Events> TcpStream::Write(std::span<const std::byte>& rest) {
  while (tls_ && !rest.empty()) {
    const absl::string_view bytes(reinterpret_cast<const char*>(rest.data()), rest.size());
    HVD_ASSIGN_OR_RETURN(const TlsStream::Progress progress, tls_->Write(bytes));
    if (progress.bytes == 0) return EventsFor(progress.wait);
    rest = rest.subspan(progress.bytes);
  }
  if (rest.empty()) return 0;
  const ssize_t sent = send(fd(), rest.data(), rest.size(), MSG_NOSIGNAL);
  if (sent < 0 && !WouldBlock()) return SystemError("can't send");
  rest = rest.subspan(std::max<ssize_t>(sent, 0));
  return rest.empty() ? 0 : POLLOUT;
}

absl::StatusOr<TcpStream::Events> TcpStream::Read(std::span<std::byte>& rest) {
  while (tls_ && !rest.empty()) {
    const std::span room(reinterpret_cast<char*>(rest.data()), rest.size());
    HVD_ASSIGN_OR_RETURN(const TlsStream::Progress progress, tls_->Read(room));
    if (progress.bytes == 0) return EventsFor(progress.wait);
    rest = rest.subspan(progress.bytes);
  }
  if (rest.empty()) return 0;
  const ssize_t got = recv(fd(), rest.data(), rest.size(), 0);
  if (got == 0) return absl::UnavailableError("it was closed by the peer");
  if (got < 0 && !WouldBlock()) return SystemError("can't receive");
  rest = rest.subspan(std::max<ssize_t>(got, 0));
  return rest.empty() ? 0 : POLLIN;
}

void TcpStream::WakeAfter(size_t bytes) {
  // Rounded down, so that the value seldom changes and never counts on bytes that TLS has taken.
  size_t units = std::min(bytes, kHighestLowWater) / kLowWaterUnit;
  if (tls_ && units > 0) --units;
  int low_water = std::max(1, static_cast<int>(units * kLowWaterUnit));
  if (std::exchange(low_water_, low_water) == low_water) return;
  // Before Linux 4.18 the socket's buffer does not grow to fit, and a higher mark is never reached.
  int buffer_bytes = 0;
  socklen_t size = sizeof(buffer_bytes);
  getsockopt(fd(), SOL_SOCKET, SO_RCVBUF, &buffer_bytes, &size);
  low_water = std::clamp(buffer_bytes / 4, 1, low_water);
  setsockopt(fd(), SOL_SOCKET, SO_RCVLOWAT, &low_water, sizeof(low_water));
}

}  // namespace hvd
