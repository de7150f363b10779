// TLS 1.3 between two processes that share a secret. There are no certificates: the secret gives a
// pre-shared key, and each connection mixes in an ECDHE exchange of its own.
#ifndef HVD_PLATFORM_TLS_H_
#define HVD_PLATFORM_TLS_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "platform/fd.h"

namespace hvd {

// What both ends must have. Making one is slow and copying one is not. Any thread may use it.
class TlsKey {
 public:
  // Keys for different purposes do not match, even with the same secret.
  static absl::StatusOr<TlsKey> Derive(absl::string_view secret, absl::string_view purpose);

 private:
  friend class TlsStream;
  struct Shared;

  explicit TlsKey(std::shared_ptr<const Shared> shared) : shared_(std::move(shared)) {}

  std::shared_ptr<const Shared> shared_;
};

// The first byte that a TLS client sends.
inline constexpr char kTlsFirstByte = 22;

// An encrypted stream over a non-blocking socket. It never blocks and raises no SIGPIPE. For one
// thread at a time.
//
// An error is final. kUnavailable means that the connection was closed or broken. kUnauthenticated
// means that the peer has another key or speaks no TLS, or that bytes were changed on the way.
class TlsStream {
 public:
  enum class Role : uint8_t { kClient, kServer };
  // What the socket must become before a call can get further.
  enum class Wait : uint8_t { kNothing, kReadable, kWritable };
  // Either some bytes, or something to wait for. Both are empty only if no bytes were asked for.
  struct Progress {
    size_t bytes = 0;
    Wait wait = Wait::kNothing;
  };

  // RFC 8446 allows AES-GCM 2^24.5 records, and OpenSSL leaves the counting to us.
  static constexpr int64_t kRecordsPerKey = int64_t{1} << 23;

  // `socket` may still be connecting.
  static absl::StatusOr<TlsStream> Open(Fd socket, const TlsKey& key, Role role,
                                        int64_t records_per_key = kRecordsPerKey);
  TlsStream(TlsStream&&) noexcept;
  TlsStream& operator=(TlsStream&&) noexcept;
  ~TlsStream();

  int fd() const;

  // Takes the handshake as far as it can go. kNothing means that it is complete, and so that the
  // peer has the key. Read() and Write() call this themselves until then.
  absl::StatusOr<Wait> Handshake();

  // Like send(): the bytes that it counts are in the kernel. It encrypts up to 256 KiB for one
  // system call, so after kWritable the next Write() must offer at least the same bytes again. They
  // may have moved in memory.
  absl::StatusOr<Progress> Write(absl::string_view bytes) { return Write(std::span(&bytes, 1)); }
  // The same for pieces that are to follow each other, as with writev().
  absl::StatusOr<Progress> Write(std::span<const absl::string_view> pieces);

  // Like recv(), but it reads ahead, where poll() can't see. So wait for the socket only after
  // kReadable, or while has_input() is false.
  absl::StatusOr<Progress> Read(std::span<char> room);
  bool has_input() const;

 private:
  class Connection;

  explicit TlsStream(std::unique_ptr<Connection> connection);

  std::unique_ptr<Connection> connection_;
};

}  // namespace hvd

#endif  // HVD_PLATFORM_TLS_H_
