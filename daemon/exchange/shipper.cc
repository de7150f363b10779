#include "daemon/exchange/shipper.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "platform/status_macros.h"

namespace hvd {

Shipper::Shipper(const HostSegment& segment, Dock& dock, int host, std::unique_ptr<Backend> backend,
                 std::function<void(absl::Status)> on_error)
    : segment_(segment),
      dock_(dock),
      host_(host),
      backend_(std::move(backend)),
      thread_("hvd-shipper", std::move(on_error)) {}

Shipper::~Shipper() {
  thread_.Stop();
  backend_->Abort();
  dock_.bell.Ring();
  thread_.Join();
}

void Shipper::Add(const Shipment& shipment, int local_rank, int other_host) {
  thread_.Add([=, this] { return Carry(shipment, local_rank, other_host); });
}

absl::Status Shipper::Carry(const Shipment& shipment, int local_rank, int other_host) {
  thread_.owner().Check();
  // The rank has not been told of the slots that were emptied for the shipment before.
  if (shipment.outbound) segment_.Notify(local_rank);
  const int position = host_ < other_host ? 0 : 1;
  std::unique_ptr<Collectives>& link = links_[other_host];
  if (!link) {
    const auto [low, high] = std::minmax(host_, other_host);
    HVD_ASSIGN_OR_RETURN(link, backend_->Open({.name = absl::StrCat("hosts", low, "-", high),
                                               .sites = {low, high},
                                               .weights = {1, 1},
                                               .position = position}));
  }
  DockRing& ring = dock_.ring(shipment.outbound);
  uint64_t step = shipment.first_step;
  for (int64_t left = shipment.wanted.bytes; left > 0; left -= DockRing::kSlotBytes, ++step) {
    HVD_RETURN_IF_ERROR(AwaitRank(ring, step, shipment.outbound));
    const std::span bytes(ring.slot(step), std::min(left, DockRing::kSlotBytes));
    HVD_RETURN_IF_ERROR(link->Broadcast(bytes, shipment.outbound ? position : 1 - position));
    if (shipment.outbound) {
      ring.MarkEmptied(step);
    } else {
      ring.MarkFilled(step);
    }
    segment_.Notify(local_rank);
  }
  return absl::OkStatus();
}

absl::Status Shipper::AwaitRank(const DockRing& ring, uint64_t step, bool outbound) const {
  const auto ready = [&] { return outbound ? ring.CanEmpty(step) : ring.CanFill(step); };
  while (!ready()) {
    const uint32_t ticket = dock_.bell.Arm();
    if (thread_.stopping()) return absl::CancelledError("the generation has ended");
    // The timeout guards against a rank that has overwritten the bell.
    if (!ready()) dock_.bell.Sleep(ticket, std::chrono::milliseconds(250));
    dock_.bell.Disarm();
  }
  return absl::OkStatus();
}

}  // namespace hvd
