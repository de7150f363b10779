#include "backends/fabric/messenger.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "platform/status_macros.h"

namespace hvd::fabric {

absl::StatusOr<std::unique_ptr<Messenger>> Messenger::Open(const TransportOptions& job,
                                                           const Options& options) {
  HVD_ASSIGN_OR_RETURN(Device device, ChooseDevice(options, job.address));
  HVD_ASSIGN_OR_RETURN(auto endpoint,
                       Endpoint::Open(std::move(device), job.host_count, options.use_wait_object));
  if (endpoint->tag_bits() < Tags::kLeastBits) {
    return absl::FailedPreconditionError(
        absl::StrCat("libfabric's provider ", endpoint->device().provider(), " has tags of ",
                     endpoint->tag_bits(), " bits, and hvd needs ", Tags::kLeastBits));
  }
  return std::unique_ptr<Messenger>(new Messenger(job, options, std::move(endpoint)));
}

Messenger::Messenger(const TransportOptions& job, const Options& options,
                     std::unique_ptr<Endpoint> endpoint)
    : site_(job.host),
      tags_(job.secret, endpoint->tag_bits(), job.host_count),
      own_key_(tags_.KeyOf(site_)),
      piece_bytes_(std::min(options.piece_bytes, endpoint->largest_message())),
      endpoint_(std::move(endpoint)) {
  const size_t slots = endpoint_->slots() - std::min(endpoint_->slots(), kBeatReceives);
  sends_.spare_slots = receives_.spare_slots = std::min(options.spare_slots, slots / 4);
  most_peers_ = slots - sends_.spare_slots;
  for (BeatWork& work : incoming_beats_) {
    work.data = std::as_writable_bytes(std::span(&work.beat, 1));
    work.tag = tags_.OfBeat(own_key_, 0);
  }
}

std::string Messenger::Protocol() const {
  const Device& device = endpoint_->device();
  return absl::StrCat("the provider ", device.provider(), " (address format ",
                      device.info->addr_format, ", tags of ", endpoint_->tag_bits(),
                      " bits, pieces of ", piece_bytes_, " bytes)");
}

absl::Status Messenger::AddPeer(int site, const std::string& address) {
  if (peers_.size() == most_peers_) {
    return absl::FailedPreconditionError(
        absl::StrCat("libfabric's queues have room for only ", most_peers_,
                     " peers. Raise the provider's TX_SIZE and RX_SIZE, which `fi_info -e` lists"));
  }
  HVD_ASSIGN_OR_RETURN(const fi_addr_t inserted, endpoint_->AddPeer(address));
  Peer& peer = peers_[site];
  peer.address = inserted;
  peer.key = tags_.KeyOf(site);
  return absl::OkStatus();
}

void Messenger::Send(int site, std::span<const std::byte> data) {
  Enqueue(sends_, site, {const_cast<std::byte*>(data.data()), data.size()});
}

uint64_t Messenger::Receive(int site, std::span<std::byte> data) {
  Enqueue(receives_, site, data);
  return peers_.at(site).receives.started();
}

bool Messenger::HasReceived(int site, uint64_t ticket) const {
  return peers_.at(site).receives.finished >= ticket;
}

bool Messenger::MaySendTo(int site, const Peer& peer) const {
  return site_ < site || peer.receives.finished > 0;
}

void Messenger::Enqueue(Direction& direction, int site, std::span<std::byte> data) {
  Peer& peer = peers_.at(site);
  Queue& queue = peer.*direction.queue;
  for (size_t at = 0; at < data.size(); at += piece_bytes_) {
    const uint64_t sequence = queue.started();
    Work& piece = queue.pieces.emplace_back();
    piece.data = data.subspan(at, std::min(piece_bytes_, data.size() - at));
    piece.tag = direction.role == Role::kSentPiece ? tags_.OfPiece(peer.key, site_, sequence)
                                                   : tags_.OfPiece(own_key_, site, sequence);
    piece.role = direction.role;
    piece.site = site;
    ++direction.unfinished;
  }
  if (!PostPieces(direction, site)) direction.backlog.insert(site);
}

bool Messenger::PostPieces(Direction& direction, int site) {
  Peer& peer = peers_.at(site);
  Queue& queue = peer.*direction.queue;
  const bool sending = direction.role == Role::kSentPiece;
  if (first_fault_ || (sending && !MaySendTo(site, peer))) return false;
  for (; queue.posted < queue.started(); ++queue.posted) {
    if (queue.own_slot_is_taken && direction.spare_slots == 0) return false;
    Work& piece = queue.pieces[queue.posted - queue.finished];
    const absl::StatusOr<bool> posted =
        sending ? endpoint_->Send(piece, peer.address) : endpoint_->Receive(piece);
    if (!posted.ok()) Blame(site, posted.status());
    if (!posted.value_or(false)) {
      must_retry_ = true;
      return false;
    }
    piece.state = State::kPosted;
    piece.has_spare_slot = std::exchange(queue.own_slot_is_taken, true);
    if (piece.has_spare_slot) --direction.spare_slots;
  }
  return true;
}

// Errors are of no interest: the peer may have left in good order, and else it will be silent.
void Messenger::PostBeat(int site, BeatWork& work, bool is_farewell) {
  const Peer& peer = peers_.at(site);
  work.beat = {peer.sends.started(), peer.receives.started(), is_farewell};
  work.data = std::as_writable_bytes(std::span(&work.beat, 1));
  work.tag = tags_.OfBeat(peer.key, site_);
  work.role = Role::kSentBeat;
  const absl::StatusOr<bool> posted =
      endpoint_->Send(work, peer.address, is_farewell ? FI_TRANSMIT_COMPLETE : 0);
  work.state = !posted.ok() ? State::kFinished : *posted ? State::kPosted : State::kUnposted;
}

absl::Status Messenger::PostAll() {
  must_retry_ = false;
  for (BeatWork& work : incoming_beats_) {
    if (work.state == State::kPosted) continue;
    HVD_ASSIGN_OR_RETURN(const bool posted, endpoint_->Receive(work, tags_.sender_mask()));
    if (posted) work.state = State::kPosted;
  }
  for (Direction* direction : {&receives_, &sends_}) {
    std::erase_if(direction->backlog, [&](int site) { return PostPieces(*direction, site); });
  }
  return absl::OkStatus();
}

absl::StatusOr<bool> Messenger::Progress() {
  for (bool moved = false;;) {
    HVD_ASSIGN_OR_RETURN(const std::span<const Completion> completions, endpoint_->Poll());
    for (const Completion& completion : completions) {
      if (completion.status.ok()) {
        moved |= OnSuccess(*static_cast<Work*>(completion.operation), completion);
      } else {
        OnError(completion);
      }
    }
    HVD_RETURN_IF_ERROR(PostAll());
    // The caller may have been waiting for just that piece.
    if (moved || completions.empty()) return moved;
  }
}

bool Messenger::OnSuccess(Work& work, const Completion& completion) {
  work.state = State::kFinished;
  switch (work.role) {
    case Role::kSentPiece:
      Finish(sends_, work);
      return true;
    case Role::kReceivedPiece:
      if (completion.received_bytes != work.data.size()) {
        Blame(work.site,
              absl::DataLossError(absl::StrCat("it sent ", completion.received_bytes,
                                               " bytes in place of ", work.data.size())));
      }
      Finish(receives_, work);
      return true;
    case Role::kReceivedBeat:
      if (const auto peer = peers_.find(tags_.SenderOf(completion.received_tag));
          peer != peers_.end() && completion.received_bytes == sizeof(Beat)) {
        peer->second.pulse.OnBeat(static_cast<BeatWork&>(work).beat);
      }
      return false;
    case Role::kSentBeat:
      return false;
  }
  return false;
}

void Messenger::Finish(Direction& direction, Work& piece) {
  Peer& peer = peers_.at(piece.site);
  Queue& queue = peer.*direction.queue;
  peer.pulse.OnPiece(direction.role == Role::kReceivedPiece);
  --direction.unfinished;
  if (piece.has_spare_slot) {
    ++direction.spare_slots;
  } else {
    queue.own_slot_is_taken = false;
  }
  while (!queue.pieces.empty() && queue.pieces.front().state == State::kFinished) {
    queue.pieces.pop_front();
    ++queue.finished;
  }
}

// The operation is looked for among ours, because it need not be one of them.
void Messenger::OnError(const Completion& completion) {
  const auto is_it = [&](const Work& work) { return &work == completion.operation; };
  for (auto& [site, peer] : peers_) {
    if (std::ranges::any_of(peer.sends.pieces, is_it) ||
        std::ranges::any_of(peer.receives.pieces, is_it)) {
      return Blame(site, completion.status);
    }
    if (is_it(peer.beat)) peer.beat.state = State::kFinished;
    if (is_it(peer.farewell)) peer.farewell.state = State::kFinished;
  }
  for (BeatWork& work : incoming_beats_) {
    if (is_it(work)) work.state = State::kFinished;
  }
  complaint_ = std::string(completion.status.message());
}

void Messenger::BeatAndListen() {
  if (std::string complaint = endpoint_->TakeComplaint(); !complaint.empty()) {
    complaint_ = std::move(complaint);
  }
  for (auto& [site, peer] : peers_) {
    const Beat& theirs = peer.pulse.last_beat();
    const bool connected = peer.receives.finished > 0;
    if (connected && peer.beat.state != State::kPosted && !theirs.is_farewell) {
      PostBeat(site, peer.beat, /*is_farewell=*/false);
    }
    const bool sending = !peer.sends.pieces.empty();
    const bool receiving = !peer.receives.pieces.empty();
    const bool overdue = (sending && peer.sends.finished < theirs.receives_started) ||
                         (receiving && peer.receives.finished < theirs.sends_started);
    const absl::Status health = peer.pulse.OnPeriod(sending || receiving, overdue, connected);
    if (health.ok()) continue;
    Blame(site, {health.code(), absl::StrCat(health.message(), " over ", endpoint_->device().name(),
                                             complaint_.empty() ? "" : ", after ", complaint_)});
  }
}

bool Messenger::TakeLeave() {
  bool done = true;
  for (auto& [site, peer] : peers_) {
    if (peer.pulse.last_beat().is_farewell) continue;
    if (peer.farewell.state == State::kUnposted) {
      PostBeat(site, peer.farewell, /*is_farewell=*/true);
    }
    done &= peer.farewell.state == State::kFinished;
  }
  return done;
}

void Messenger::Blame(int site, absl::Status status) {
  if (!first_fault_) first_fault_ = {site, std::move(status)};
}

}  // namespace hvd::fabric
