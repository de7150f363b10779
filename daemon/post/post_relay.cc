#include "daemon/post/post_relay.h"

#include <algorithm>
#include <cstdlib>

#include "window/post/post_segment.h"

namespace hvd {

PostRelay::PostRelay(Context context)
    : context_(std::move(context)),
      parent_(context_.tree.ParentOf(context_.host)),
      children_(context_.tree.ChildrenOf(context_.host)),
      local_ranks_(context_.tree.ranks_of(context_.host).List()) {}

int PostRelay::DockFor(int from_host, int to_host) {
  return from_host / std::abs(to_host - from_host) % kDocks;
}

int PostRelay::NextHop(int host) const {
  if (host == context_.host) return host;
  for (const HostTree::Branch& child : children_) {
    if (host >= child.host && host < child.end) return child.host;
  }
  return parent_;
}

absl::Status PostRelay::FromRank(int rank, Mail mail) {
  mail.from = rank;
  return Route(context_.host, std::move(mail));
}

absl::Status PostRelay::FromNeighbour(int neighbour, Mail mail) {
  return Route(neighbour, std::move(mail));
}

absl::Status PostRelay::Route(int source, Mail mail) {
  const auto exists = [&](int rank) { return rank >= 0 && rank < context_.tree.size(); };
  if (!exists(mail.from) || !exists(mail.to) || HostOf(mail.from) == HostOf(mail.to)) {
    return absl::InternalError("mail that is not between ranks of two hosts");
  }
  Envelope envelope;
  if (mail.envelope.size() > kMaxEnvelopeBytes || !wire::Decode(mail.envelope, envelope) ||
      std::holds_alternative<Piece>(envelope)) {
    return absl::InternalError("a malformed envelope");
  }
  const auto* wanted = std::get_if<ShipmentWanted>(&envelope);
  const int origin =
      std::holds_alternative<Shipment>(envelope) ? parent_ : NextHop(HostOf(mail.from));
  const int next = wanted ? parent_ : NextHop(HostOf(mail.to));
  if (source != origin || next == source) {
    return absl::InternalError("mail that can't have come that way");
  }
  if (!wanted) {
    Forward(std::move(mail), envelope);
  } else if (parent_ >= 0) {
    context_.send(parent_, std::move(mail));
  } else {
    const Envelope outbound = Shipment{*wanted, true}, inbound = Shipment{*wanted, false};
    Forward({mail.from, mail.to, wire::Encode(outbound)}, outbound);
    Forward({mail.to, mail.from, wire::Encode(inbound)}, inbound);
  }
  return absl::OkStatus();
}

void PostRelay::Forward(Mail mail, const Envelope& envelope) {
  const int next = NextHop(HostOf(mail.to));
  if (next != context_.host) return context_.send(next, std::move(mail));
  const int local_rank =
      static_cast<int>(std::ranges::lower_bound(local_ranks_, mail.to) - local_ranks_.begin());
  if (const auto* ordered = std::get_if<Shipment>(&envelope)) {
    Shipment shipment = *ordered;
    const int other = HostOf(mail.from);
    shipment.dock = shipment.outbound ? DockFor(next, other) : DockFor(other, next);
    uint64_t& booked = steps_booked_[shipment.dock][shipment.outbound];
    shipment.first_step = booked;
    booked += DivideUp(shipment.wanted.bytes, DockRing::kSlotBytes);
    context_.ship(shipment, local_rank, other);
    mail.envelope = wire::Encode(Envelope(shipment));
  }
  context_.deliver(local_rank, std::move(mail), std::holds_alternative<Withdrawal>(envelope));
}

}  // namespace hvd
