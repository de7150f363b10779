#include "client/post/local_mail.h"

#include <cstring>

#include "platform/status_macros.h"

namespace hvd {
namespace {

absl::Status DamagedMailbox() { return absl::InternalError("a mailbox has been overwritten"); }

}  // namespace

absl::string_view LocalMail::Encode(const Envelope& envelope) {
  encoded_.clear();
  wire::Inline sharing;
  wire::Writer(encoded_, sharing)(envelope);
  return encoded_;
}

int LocalMail::FindFreeCell(int begin, int end) const {
  for (int index = begin; index < end; ++index) {
    if (own_.cells[index].holder.load() == 0) return index;
  }
  return -1;
}

void LocalMail::Summon(int rank) const {
  post_.mailbox(rank).summoned.store(true);
  host_.Wake(rank);
}

void LocalMail::Lend(int index, int addressee, absl::string_view envelope, Urgency urgency) {
  Mailbox::Cell& cell = own_.cells[index];
  cell.holder.store(addressee + 1, std::memory_order_relaxed);  // The push below publishes it.
  cell.length = static_cast<uint32_t>(envelope.size());
  std::memcpy(cell.envelope, envelope.data(), envelope.size());
  std::atomic<uint32_t>& inbox = post_.mailbox(addressee).inbox;
  // An inbox is usually empty, and assuming so saves fetching it twice.
  for (uint32_t newest = 0;;) {
    cell.older = newest;
    if (inbox.compare_exchange_weak(newest, self_ * Mailbox::kCells + index + 1)) break;
  }
  switch (urgency) {
    case Urgency::kCallers:
      host_.rank(addressee).caller_bell.Ring();
      return;
    case Urgency::kDemand:
      return host_.Notify(addressee);
    case Urgency::kAlways:
      return Summon(addressee);
  }
}

void LocalMail::Send(int addressee, const Envelope& envelope, Urgency urgency) {
  const int index = backlog_.empty() ? FindFreeCell(0, Mailbox::kPlainCells) : -1;
  if (index >= 0) return Lend(index, addressee, Encode(envelope), urgency);
  backlog_.push_back({addressee, std::string(Encode(envelope)), urgency});
  own_.out_of_cells.store(true);
  SendBacklog();
}

bool LocalMail::SendBacklog() {
  bool sent = false;
  for (; !backlog_.empty(); backlog_.pop_front(), sent = true) {
    const int index = FindFreeCell(0, Mailbox::kPlainCells);
    if (index < 0) break;
    const Unsent& next = backlog_.front();
    Lend(index, next.addressee, next.envelope, next.urgency);
  }
  if (backlog_.empty()) {
    own_.out_of_cells.store(false);
    return sent;
  }
  // Those who hold the cells may not be expecting mail, and must not hold up that of the others.
  for (int index = 0; index < Mailbox::kPlainCells; ++index) {
    const uint32_t holder = own_.cells[index].holder.load() - 1;
    if (holder >= post_.ranks() || post_.mailbox(static_cast<int>(holder)).summoned) continue;
    Summon(static_cast<int>(holder));
  }
  return sent;
}

bool LocalMail::SendPiece(int addressee, PostCall& call) {
  const int index = FindFreeCell(Mailbox::kPlainCells, Mailbox::kCells);
  if (index < 0) return false;
  call.CopyTo(own_.pieces[index - Mailbox::kPlainCells], Mailbox::kPieceBytes, copier_);
  Lend(index, addressee, Encode(Piece{call.id}), Urgency::kDemand);
  return true;
}

absl::Status LocalMail::Read(Reader reader) {
  if (own_.summoned.load()) own_.summoned.store(false);
  const size_t all_cells = static_cast<size_t>(post_.ranks()) * Mailbox::kCells;
  const auto owner_of = [](uint32_t cell) { return static_cast<int>(cell / Mailbox::kCells); };
  newest_first_.clear();
  for (uint32_t number = own_.inbox.exchange(0); number != 0;) {
    if (number > all_cells || newest_first_.size() == all_cells) return DamagedMailbox();
    const uint32_t cell = newest_first_.emplace_back(number - 1);
    number = post_.mailbox(owner_of(cell)).cells[cell % Mailbox::kCells].older;
  }
  for (; !newest_first_.empty(); newest_first_.pop_back()) {
    const int sender = owner_of(newest_first_.back());
    const int index = static_cast<int>(newest_first_.back() % Mailbox::kCells);
    Mailbox& theirs = post_.mailbox(sender);
    Mailbox::Cell& cell = theirs.cells[index];
    const uint32_t length = cell.length;
    Envelope envelope;
    if (length > kMaxEnvelopeBytes || !wire::Decode({cell.envelope, length}, envelope)) {
      return DamagedMailbox();
    }
    const std::byte* piece =
        index < Mailbox::kPlainCells ? nullptr : theirs.pieces[index - Mailbox::kPlainCells];
    HVD_RETURN_IF_ERROR(reader(sender, envelope, piece));
    cell.holder.store(0);
    if (piece || theirs.out_of_cells.load()) host_.Notify(sender);
  }
  return absl::OkStatus();
}

}  // namespace hvd
