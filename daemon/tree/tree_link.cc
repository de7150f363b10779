#include "daemon/tree/tree_link.h"

#include <sys/socket.h>

#include <array>

#include "absl/strings/str_cat.h"
#include "platform/crypto.h"

namespace hvd {
namespace {

std::string ClaimOf(const Greeting& greeting) {
  return absl::StrCat("tree ", kProtocolVersion, " ", greeting.generation, " ", greeting.host);
}

}  // namespace

Greeting Greeting::Make(int64_t generation, int host, const std::string& secret) {
  Greeting greeting{generation, host};
  Prove(secret, ClaimOf(greeting)).copy(greeting.proof, sizeof(greeting.proof));
  return greeting;
}

bool Greeting::Proves(const std::string& secret) const {
  return IsProof({proof, sizeof(proof)}, secret, ClaimOf(*this));
}

void TreeLink::Attach(Fd socket, const Greeting* greeting) {
  socket_ = std::move(socket);
  heard_ = !greeting;
  if (greeting) output_.Append({reinterpret_cast<const char*>(greeting), sizeof(*greeting)});
  watch_.emplace(loop_, socket_.get(), [this] {
    Flush();
    Read();
  });
  Flush();
}

void TreeLink::Flush() {
  loop_.owner().Check();
  const absl::string_view unsent = output_.unread();
  if (!watch_ || unsent.empty()) return;
  const ssize_t sent = send(socket_.get(), unsent.data(), unsent.size(), MSG_NOSIGNAL);
  if (sent >= 0) {
    output_.Consume(sent);
  } else if (errno != EAGAIN) {
    // Reading goes on to the end, since the neighbour may have said why it left.
    output_.Consume(unsent.size());
  }
  watch_->WantWritable(!output_.unread().empty());
}

void TreeLink::Read() {
  std::array<char, 64 << 10> buffer;
  const ssize_t count = recv(socket_.get(), buffer.data(), buffer.size(), 0);
  if (count < 0 && errno == EAGAIN) return;
  if (count <= 0) return Break(heard_ ? Breakage::kClosed : Breakage::kUnreachable);
  heard_ = true;
  events_.on_bytes();
  input_.Append({buffer.data(), static_cast<size_t>(count)});
  while (const auto frame = input_.Pop()) {
    Message message;
    if (!wire::Decode(*frame, message, received_)) return Break(Breakage::kMalformed);
    events_.on_message(std::move(message));
  }
  if (input_.NextLength() > kMaxFrameBytes) Break(Breakage::kMalformed);
}

void TreeLink::Break(Breakage how) {
  watch_.reset();
  shutdown(socket_.get(), SHUT_RDWR);
  events_.on_broken(how);
}

}  // namespace hvd
