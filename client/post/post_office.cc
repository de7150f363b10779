#include "client/post/post_office.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "platform/status_macros.h"

namespace hvd {
namespace {

absl::Status StrayEnvelope(int sender) {
  return absl::InternalError(
      absl::StrCat("an envelope from rank ", sender, " fits no send or receive of this rank"));
}

}  // namespace

PostOffice::PostOffice(Owner& owner, const HostSegment& host, const PostSegment& post, int rank,
                       std::vector<int> local_ranks)
    : owner_(owner),
      post_(post),
      rank_(rank),
      local_ranks_(std::move(local_ranks)),
      local_(host, post, LocalRankOf(rank)) {}

int PostOffice::LocalRankOf(int rank) const {
  const auto found = std::ranges::lower_bound(local_ranks_, rank);
  if (found == local_ranks_.end() || *found != rank) return -1;
  return static_cast<int>(found - local_ranks_.begin());
}

void PostOffice::Post(int addressee, const Envelope& envelope, Urgency urgency) {
  if (const int local_rank = LocalRankOf(addressee); local_rank >= 0) {
    local_.Send(local_rank, envelope, urgency);
  } else {
    owner_.SendToAgent({rank_, addressee, wire::Encode(envelope)});
  }
}

void PostOffice::Add(PostCallPtr call) {
  if (call->is_send) return MakeOffer(std::move(call));
  if (auto pairing = matcher_.Add(std::move(call))) Accept(*std::move(pairing));
}

void PostOffice::MakeOffer(PostCallPtr send) {
  send->id = offers_made_++;
  Offer offer{send->id, send->label, send->contents, send->has_callback};
  const int64_t bytes = send->contents.bytes();
  if (bytes > 0 && bytes <= kMaxEnclosedBytes && !send->contents.on_device &&
      unanswered_bytes_ + bytes <= kMostUnansweredBytes) {
    offer.enclosure.resize(bytes);
    send->CopyTo(reinterpret_cast<std::byte*>(offer.enclosure.data()), bytes, copier_);
    unanswered_bytes_ += bytes;
  }
  Post(send->peer, std::move(offer), Urgency::kDemand);
  const int64_t id = send->id;
  offered_.emplace(id, std::move(send));
}

void PostOffice::Accept(Matcher::Pairing pairing) {
  PostCall& receive = *pairing.receive;
  const int sender = pairing.arrival.sender;
  const Offer& offer = pairing.arrival.offer;
  receive.peer = sender;
  receive.id = offer.id;
  if (offer.contents != receive.contents) {
    Post(sender, Answer{offer.id, Answer::Verdict::kMismatched, receive.contents},
         Urgency::kDemand);
    return owner_.Finish(receive, receive.Mismatch(rank_, offer.contents));
  }
  if (offer.encloses_all()) {
    // The answer often comes just before the sender waits, when waking its progress thread would
    // cost more than the whole message.
    Post(sender, Answer{offer.id}, offer.has_callback ? Urgency::kDemand : Urgency::kCallers);
    if (!offer.enclosure.empty()) {
      receive.CopyFrom(reinterpret_cast<const std::byte*>(offer.enclosure.data()),
                       std::ssize(offer.enclosure));
    }
    return owner_.Finish(receive, absl::OkStatus());
  }
  owner_.OnMatched(receive);
  if (receive.contents.on_device || LocalRankOf(sender) >= 0) {
    Post(sender, Answer{offer.id}, Urgency::kDemand);
  } else {
    Post(sender, ShipmentWanted{offer.id, receive.contents.bytes()}, Urgency::kDemand);
  }
  if (receive.contents.on_device) return owner_.MoveOnGpu(std::move(pairing.receive));
  accepted_.emplace(std::pair(sender, offer.id), std::move(pairing.receive));
}

absl::Status PostOffice::Receive(const Mail& mail) {
  Envelope envelope;
  if (!wire::Decode(mail.envelope, envelope)) return StrayEnvelope(mail.from);
  return Open(mail.from, envelope, nullptr);
}

absl::Status PostOffice::Open(int sender, Envelope& envelope, const std::byte* piece) {
  return Match(
      envelope,
      [&](Offer& offer) {
        auto pairing = matcher_.Add(Matcher::Arrival{sender, std::move(offer)});
        if (pairing) Accept(*std::move(pairing));
        return absl::OkStatus();
      },
      [&](Answer& answer) { return OnAnswer(sender, answer); },
      [&](Withdrawal& withdrawal) {
        if (matcher_.RemoveOffer(sender, withdrawal.id)) {
          Post(sender, Answer{withdrawal.id, Answer::Verdict::kWithdrawn}, Urgency::kDemand);
        }
        return absl::OkStatus();
      },
      [&](Piece& next) { return OnPiece(sender, next.id, piece); },
      [&](ShipmentWanted&) { return StrayEnvelope(sender); },
      [&](Shipment& shipment) { return OnShipment(sender, shipment); });
}

PostCallPtr PostOffice::TakeOffered(int receiver, int64_t id) {
  const auto found = offered_.find(id);
  if (found == offered_.end() || found->second->peer != receiver) return nullptr;
  PostCallPtr send = std::move(found->second);
  offered_.erase(found);
  unanswered_bytes_ -= send->moved_bytes;
  return send;
}

absl::Status PostOffice::OnAnswer(int receiver, const Answer& answer) {
  PostCallPtr send = TakeOffered(receiver, answer.id);
  if (!send) return StrayEnvelope(receiver);
  if (answer.verdict == Answer::Verdict::kMismatched) {
    owner_.Finish(*send, send->Mismatch(rank_, answer.expected));
  } else if (answer.verdict == Answer::Verdict::kWithdrawn) {
    if (send->withdrawal.ok()) return StrayEnvelope(receiver);
    owner_.Finish(*send, send->withdrawal);
  } else if (send->bytes_left() == 0) {
    owner_.Finish(*send, absl::OkStatus());
  } else if (send->contents.on_device) {
    owner_.OnMatched(*send);
    owner_.MoveOnGpu(std::move(send));
  } else {
    if (LocalRankOf(receiver) < 0) return StrayEnvelope(receiver);
    owner_.OnMatched(*send);
    sending_.push_back(std::move(send));
  }
  return absl::OkStatus();
}

absl::Status PostOffice::OnPiece(int sender, int64_t id, const std::byte* piece) {
  const auto found = accepted_.find(std::pair(sender, id));
  if (!piece || found == accepted_.end()) return StrayEnvelope(sender);
  PostCall& receive = *found->second;
  receive.CopyFrom(piece, Mailbox::kPieceBytes);
  if (receive.bytes_left() > 0) return absl::OkStatus();
  owner_.Finish(receive, absl::OkStatus());
  accepted_.erase(found);
  return absl::OkStatus();
}

absl::Status PostOffice::OnShipment(int peer, const Shipment& shipment) {
  PostCallPtr call;
  if (shipment.outbound) {
    call = TakeOffered(peer, shipment.wanted.id);
  } else if (auto node = accepted_.extract(std::pair(peer, shipment.wanted.id))) {
    call = std::move(node.mapped());
  }
  if (!call || call->bytes_left() != shipment.wanted.bytes || call->contents.on_device ||
      LocalRankOf(peer) >= 0) {
    return StrayEnvelope(peer);
  }
  if (shipment.outbound) owner_.OnMatched(*call);
  docked_[shipment.dock][shipment.outbound].push_back({std::move(call), shipment.first_step});
  ++docked_count_;
  return absl::OkStatus();
}

absl::StatusOr<bool> PostOffice::Advance() {
  bool progressed = local_.has_unread();
  if (progressed) {
    HVD_RETURN_IF_ERROR(local_.Read([this](int sender, Envelope& envelope, const std::byte* piece) {
      return Open(local_ranks_[sender], envelope, piece);
    }));
  }
  if (local_.has_backlog()) progressed |= local_.SendBacklog();
  if (!sending_.empty()) progressed |= SendPiece();
  for (int dock = 0; docked_count_ > 0 && dock < kDocks; ++dock) {
    for (const bool outbound : {true, false}) progressed |= MoveAtDock(dock, outbound);
  }
  return progressed;
}

bool PostOffice::SendPiece() {
  PostCall& send = *sending_.front();
  if (!local_.SendPiece(LocalRankOf(send.peer), send)) return false;
  if (send.bytes_left() > 0) return true;
  owner_.Finish(send, absl::OkStatus());
  sending_.pop_front();
  return true;
}

bool PostOffice::MoveAtDock(int dock, bool outbound) {
  std::deque<Docked>& queue = docked_[dock][outbound];
  if (queue.empty()) return false;
  auto& [call, step] = queue.front();
  DockRing& ring = post_.dock(dock).ring(outbound);
  if (!(outbound ? ring.CanFill(step) : ring.CanEmpty(step))) return false;
  if (outbound) {
    call->CopyTo(ring.slot(step), DockRing::kSlotBytes, copier_);
    ring.MarkFilled(step++);
  } else {
    call->CopyFrom(ring.slot(step), DockRing::kSlotBytes);
    ring.MarkEmptied(step++);
  }
  post_.dock(dock).bell.Ring();
  if (call->bytes_left() > 0) return true;
  owner_.Finish(*call, absl::OkStatus());
  queue.pop_front();
  --docked_count_;
  return true;
}

void PostOffice::Withdraw(absl::FunctionRef<bool(const PostCall&)> chosen,
                          absl::FunctionRef<absl::Status(const PostCall&)> reason) {
  for (const PostCallPtr& receive : matcher_.RemoveReceives(chosen)) {
    owner_.Finish(*receive, reason(*receive));
  }
  for (auto& [id, send] : offered_) {
    if (!send->withdrawal.ok() || !chosen(*send)) continue;
    send->withdrawal = reason(*send);
    Post(send->peer, Withdrawal{id}, Urgency::kAlways);
  }
}

const PostCall* PostOffice::FindUnmatched(const hvd_op* op) const {
  for (const PostCallPtr& receive : matcher_.receives()) {
    if (receive->op == op) return receive.get();
  }
  for (const auto& [id, send] : offered_) {
    if (send->op == op) return send.get();
  }
  return nullptr;
}

}  // namespace hvd
