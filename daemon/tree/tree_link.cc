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

void TreeLink::Attach(TreeSocket socket, const Greeting* greeting) {
  socket_ = std::move(socket);
  heard_ = !greeting;
  if (greeting) output_.Append({reinterpret_cast<const char*>(greeting), sizeof(*greeting)});
  watch_.emplace(loop_, socket_.fd(), [this] {
    Flush();
    Read();
    if (watch_) Rewatch();
  });
  Flush();
  Rewatch();
}

void TreeLink::Flush() {
  loop_.owner().Check();
  const absl::string_view unsent = output_.unread();
  if (!watch_ || unsent.empty()) return;
  // After an error, reading goes on to the end, since the neighbour may have said why it left.
  output_.Consume(socket_.Write(unsent).value_or(unsent.size()));
  Rewatch();
}

void TreeLink::Read() {
  std::array<char, 64 << 10> buffer;
  const absl::StatusOr<size_t> count = socket_.Read(buffer);
  if (!count.ok()) {
    if (!heard_) return Break(Breakage::kUnreachable);
    return Break(absl::IsUnauthenticated(count.status()) ? Breakage::kMalformed
                                                         : Breakage::kClosed);
  }
  if (*count == 0) return;
  heard_ = true;
  events_.on_bytes();
  input_.Append({buffer.data(), *count});
  while (const auto frame = input_.Pop()) {
    Message message;
    if (!wire::Decode(*frame, message, received_)) return Break(Breakage::kMalformed);
    events_.on_message(std::move(message));
  }
  if (input_.NextLength() > kMaxFrameBytes) Break(Breakage::kMalformed);
}

void TreeLink::Break(Breakage how) {
  watch_.reset();
  shutdown(socket_.fd(), SHUT_RDWR);
  events_.on_broken(how);
}

}  // namespace hvd
