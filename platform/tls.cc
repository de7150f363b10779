#include "platform/tls.h"

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <string>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "platform/crypto.h"
#include "platform/status_macros.h"

namespace hvd {
namespace {

// The most plain bytes for one system call. With their records they stay in the L2 cache.
constexpr size_t kTlsBatchBytes = 256 << 10;
// Room for the headers and tags of a batch's records, and for a change of key.
constexpr size_t kTlsSlackBytes = 1 << 10;
constexpr size_t kTlsBufferBytes = kTlsBatchBytes + 2 * kTlsSlackBytes;

constexpr absl::string_view kPskIdentity = "hvd";
constexpr std::array<unsigned char, 2> kAes128GcmSha256 = {0x13, 0x01};

// Empties this thread's queue of errors, which SSL_get_error() needs to be empty.
std::string TakeOpenSslReason() {
  const char* reason = ERR_reason_error_string(ERR_peek_error());
  ERR_clear_error();
  return reason ? reason : "no reason given";
}

absl::Status TlsSetupError() {
  return absl::InternalError("can't set up TLS: " + TakeOpenSslReason());
}

// OpenSSL takes a pre-shared key in the form of a session to resume.
SSL_SESSION* NewPskSession(SSL* ssl) {
  const auto& psk = *static_cast<const std::string*>(SSL_CTX_get_app_data(SSL_get_SSL_CTX(ssl)));
  SSL_SESSION* session = SSL_SESSION_new();
  if (session &&
      SSL_SESSION_set1_master_key(session, reinterpret_cast<const unsigned char*>(psk.data()),
                                  psk.size()) &&
      SSL_SESSION_set_cipher(session, SSL_CIPHER_find(ssl, kAes128GcmSha256.data())) &&
      SSL_SESSION_set_protocol_version(session, TLS1_3_VERSION)) {
    return session;
  }
  SSL_SESSION_free(session);
  return nullptr;
}

int OfferPsk(SSL* ssl, const EVP_MD*, const unsigned char** identity, size_t* length,
             SSL_SESSION** session) {
  *identity = reinterpret_cast<const unsigned char*>(kPskIdentity.data());
  *length = kPskIdentity.size();
  *session = NewPskSession(ssl);
  return *session != nullptr;
}

int FindPsk(SSL* ssl, const unsigned char*, size_t, SSL_SESSION** session) {
  *session = NewPskSession(ssl);
  return *session != nullptr;
}

}  // namespace

struct TlsKey::Shared {
  std::string psk;
  std::unique_ptr<SSL_CTX, decltype(&SSL_CTX_free)> context{SSL_CTX_new(TLS_method()),
                                                            SSL_CTX_free};
};

absl::StatusOr<TlsKey> TlsKey::Derive(absl::string_view secret, absl::string_view purpose) {
  if (secret.empty()) return absl::InvalidArgumentError("TLS needs a secret that is not empty");
  auto shared = std::make_shared<Shared>();
  shared->psk = absl::HexStringToBytes(Prove(secret, absl::StrCat("TLS key for ", purpose)));
  SSL_CTX* context = shared->context.get();
  if (!context || !SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) ||
      !SSL_CTX_set_max_proto_version(context, TLS1_3_VERSION) ||
      !SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256") ||
      !SSL_CTX_set_num_tickets(context, 0) || !SSL_CTX_set_app_data(context, &shared->psk)) {
    return TlsSetupError();
  }
  SSL_CTX_clear_options(context, SSL_OP_ALLOW_NO_DHE_KEX | SSL_OP_ENABLE_MIDDLEBOX_COMPAT);
  SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
  SSL_CTX_set_psk_use_session_callback(context, OfferPsk);
  SSL_CTX_set_psk_find_session_callback(context, FindPsk);
  return TlsKey(std::move(shared));
}

// OpenSSL talks to a pair of buffers, and this class moves those to and from the socket. Given the
// socket itself, OpenSSL would make a system call for each record of 16 KiB, and raise SIGPIPE.
class TlsStream::Connection {
 public:
  Connection(Fd socket, TlsKey key, int64_t records_per_key)
      : socket_(std::move(socket)), key_(std::move(key)), records_per_key_(records_per_key) {}

  absl::Status Start(Role role) {
    ssl_.reset(SSL_new(key_.shared_->context.get()));
    BIO* wire = nullptr;
    if (!ssl_ || !BIO_new_bio_pair(&inner_, kTlsBufferBytes, &wire, kTlsBufferBytes)) {
      return TlsSetupError();
    }
    wire_.reset(wire);
    SSL_set_bio(ssl_.get(), inner_, inner_);
    if (role == Role::kServer) {
      SSL_set_accept_state(ssl_.get());  // It has no certificate, so only the key can succeed.
      return absl::OkStatus();
    }
    // No authority is trusted, so a server can't offer a certificate in place of the key.
    SSL_set_verify(ssl_.get(), SSL_VERIFY_PEER, nullptr);
    SSL_set_connect_state(ssl_.get());
    return absl::OkStatus();
  }

  int fd() const { return socket_.get(); }
  bool has_input() const { return SSL_pending(ssl_.get()) > 0 || BIO_ctrl_pending(inner_) > 0; }

  absl::StatusOr<Wait> Handshake() {
    while (!established_) {
      HVD_RETURN_IF_ERROR(refusal_);
      ERR_clear_error();
      const int result = SSL_do_handshake(ssl_.get());
      if (result != 1 && !NeedsInput(result)) return Refuse("the TLS handshake failed");
      HVD_ASSIGN_OR_RETURN(const bool sent, SendRecords());
      if (!sent) return Wait::kWritable;
      established_ = result == 1;
      if (established_) break;
      HVD_ASSIGN_OR_RETURN(const size_t received, ReceiveRecords());
      if (received == 0) return Wait::kReadable;
    }
    return Wait::kNothing;
  }

  absl::StatusOr<Progress> Write(std::span<const absl::string_view> pieces) {
    HVD_ASSIGN_OR_RETURN(const Wait wait, Handshake());
    if (wait != Wait::kNothing) return Progress{.wait = wait};
    HVD_RETURN_IF_ERROR(refusal_);
    if (sealed_ == 0) HVD_RETURN_IF_ERROR(Seal(pieces));
    HVD_ASSIGN_OR_RETURN(const bool sent, SendRecords());
    if (!sent) return Progress{.wait = Wait::kWritable};
    return Progress{.bytes = std::exchange(sealed_, 0)};
  }

  absl::StatusOr<Progress> Read(std::span<char> room) {
    HVD_ASSIGN_OR_RETURN(const Wait wait, Handshake());
    if (wait != Wait::kNothing) return Progress{.wait = wait};
    HVD_RETURN_IF_ERROR(refusal_);
    ERR_clear_error();
    size_t filled = 0;
    while (filled < room.size()) {
      size_t count = 0;
      const int result = SSL_read_ex(ssl_.get(), &room[filled], room.size() - filled, &count);
      filled += count;
      if (result == 1) continue;
      if (!NeedsInput(result)) return Refuse("TLS refused a record");
      if (filled > 0) break;
      HVD_ASSIGN_OR_RETURN(const size_t received, ReceiveRecords());
      if (received == 0) return Progress{.wait = Wait::kReadable};
    }
    return Progress{.bytes = filled};
  }

 private:
  bool NeedsInput(int result) const {
    return SSL_get_error(ssl_.get(), result) == SSL_ERROR_WANT_READ;
  }

  absl::Status Refuse(absl::string_view what) {
    refusal_ = absl::UnauthenticatedError(absl::StrCat(what, ": ", TakeOpenSslReason()));
    SendRecords().IgnoreError();  // The alert, which tells the peer why.
    return refusal_;
  }

  // Encrypts as much of `pieces` as makes one batch.
  absl::Status Seal(std::span<const absl::string_view> pieces) {
    if (records_ >= records_per_key_) {
      if (!SSL_key_update(ssl_.get(), SSL_KEY_UPDATE_NOT_REQUESTED)) {
        return Refuse("TLS can't change its key");
      }
      records_ = 0;
    }
    for (const absl::string_view piece : pieces) {
      if (piece.empty()) continue;
      const size_t room = BIO_ctrl_get_write_guarantee(inner_);
      if (room <= kTlsSlackBytes || sealed_ == kTlsBatchBytes) break;
      const size_t count =
          std::min({piece.size(), room - kTlsSlackBytes, kTlsBatchBytes - sealed_});
      if (SSL_write(ssl_.get(), piece.data(), static_cast<int>(count)) <= 0) {
        return Refuse("TLS can't encrypt");
      }
      sealed_ += count;
      records_ += static_cast<int64_t>((count - 1) / SSL3_RT_MAX_PLAIN_LENGTH + 1);
      if (count < piece.size()) break;
    }
    return absl::OkStatus();
  }

  // Returns whether the kernel has taken all that was waiting.
  absl::StatusOr<bool> SendRecords() {
    while (BIO_ctrl_pending(wire_.get()) > 0) {
      char* bytes = nullptr;
      const int waiting = BIO_nread0(wire_.get(), &bytes);
      const ssize_t sent = send(fd(), bytes, waiting, MSG_NOSIGNAL | MSG_DONTWAIT);
      if (sent < 0 && errno == EAGAIN) return false;
      if (sent < 0) return SystemError("can't send");
      BIO_nread(wire_.get(), &bytes, static_cast<int>(sent));
      if (sent < waiting) return false;
    }
    return true;
  }

  // Returns the number of bytes. Only for when OpenSSL has used up the earlier ones.
  absl::StatusOr<size_t> ReceiveRecords() {
    char* room = nullptr;
    const int size = BIO_nwrite0(wire_.get(), &room);
    const ssize_t received = recv(fd(), room, size, MSG_DONTWAIT);
    if (received < 0 && errno == EAGAIN) return 0;
    if (received < 0) return SystemError("can't receive");
    if (received == 0) return absl::UnavailableError("the peer closed the connection");
    BIO_nwrite(wire_.get(), &room, static_cast<int>(received));
    return received;
  }

  const Fd socket_;
  const TlsKey key_;
  const int64_t records_per_key_;
  std::unique_ptr<SSL, decltype(&SSL_free)> ssl_{nullptr, SSL_free};
  BIO* inner_ = nullptr;  // OpenSSL's end of the pair, which `ssl_` owns.
  std::unique_ptr<BIO, decltype(&BIO_free)> wire_{nullptr, BIO_free};
  bool established_ = false;
  absl::Status refusal_;
  size_t sealed_ = 0;    // Plain bytes that are encrypted, and that Write() has yet to count.
  int64_t records_ = 0;  // Under the current key.
};

absl::StatusOr<TlsStream> TlsStream::Open(Fd socket, const TlsKey& key, Role role,
                                          int64_t records_per_key) {
  auto connection = std::make_unique<Connection>(std::move(socket), key, records_per_key);
  HVD_RETURN_IF_ERROR(connection->Start(role));
  return TlsStream(std::move(connection));
}

TlsStream::TlsStream(std::unique_ptr<Connection> connection) : connection_(std::move(connection)) {}
TlsStream::TlsStream(TlsStream&&) noexcept = default;
TlsStream& TlsStream::operator=(TlsStream&&) noexcept = default;
TlsStream::~TlsStream() = default;

int TlsStream::fd() const { return connection_->fd(); }

absl::StatusOr<TlsStream::Wait> TlsStream::Handshake() { return connection_->Handshake(); }

absl::StatusOr<TlsStream::Progress> TlsStream::Write(std::span<const absl::string_view> pieces) {
  return connection_->Write(pieces);
}

absl::StatusOr<TlsStream::Progress> TlsStream::Read(std::span<char> room) {
  return connection_->Read(room);
}

bool TlsStream::has_input() const { return connection_->has_input(); }

}  // namespace hvd
