#include "launcher/supervisor/notes.h"

#include <fcntl.h>

#include <algorithm>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "platform/local_socket.h"
#include "platform/status_macros.h"

namespace hvd::launcher {
namespace {

std::optional<wire::Note> ParseNote(const std::string& packet) {
  const std::vector<std::string> words = absl::StrSplit(packet, absl::MaxSplits(' ', 2));
  int64_t worker = 0;
  wire::Note::Kind kind{};
  if (words.size() != 3 || !absl::SimpleAtoi(words[0], &worker) ||
      !wire::Note::Kind_Parse(words[1], &kind)) {
    return std::nullopt;
  }
  wire::Note note;
  note.set_worker(worker);
  note.set_kind(kind);
  note.set_text(words[2]);
  return note;
}

}  // namespace

absl::Status Notes::Listen(const std::string& name) {
  HVD_ASSIGN_OR_RETURN(listener_, ListenLocal(name));
  fcntl(listener_.get(), F_SETFL, O_NONBLOCK);
  listener_watch_.emplace(loop_, listener_.get(), [this] { Accept(); });
  return absl::OkStatus();
}

void Notes::Seat(int64_t worker, Answer variables) {
  const Answer& answer = seats_[worker] = std::move(variables);
  const auto caller = std::ranges::find(callers_, std::optional(worker), &Caller::spare);
  if (caller != callers_.end()) Reply(caller, answer);
}

void Notes::Accept() {
  Fd socket(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  if (!socket.valid() || !TrustedPeer(socket).ok()) return;
  const auto caller = callers_.emplace(callers_.end());
  caller->socket = std::move(socket);
  caller->watch.emplace(loop_, caller->socket.get(), [this, caller] { Hear(caller); });
}

void Notes::Hear(Callers::iterator caller) {
  const absl::StatusOr<Packet> packet = ReceivePacket(caller->socket);
  const std::optional<wire::Note> note = packet.ok() ? ParseNote(packet->bytes) : std::nullopt;
  if (!note) {
    callers_.erase(caller);
    return;
  }
  const Answer answer = handle_(*note);
  if (note->kind() != wire::Note::SPARE_READY) return Reply(caller, answer);
  if (seats_.contains(note->worker())) return Reply(caller, seats_[note->worker()]);
  caller->spare = note->worker();
}

void Notes::Reply(Callers::iterator caller, const Answer& answer) {
  std::string packet = ">";
  for (const std::string& entry : answer) packet.append(entry).push_back('\0');
  SendPacket(caller->socket, packet).IgnoreError();  // The worker may have ended.
  callers_.erase(caller);
}

}  // namespace hvd::launcher
