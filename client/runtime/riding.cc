#include "client/runtime/riding.h"

#include "client/runtime/admission.h"
#include "client/runtime/outputs.h"
#include "window/parcels.h"

namespace hvd {
namespace {

// Parcels that do not fold all go to every host. Together they may be this many times the limit.
constexpr int64_t kCargoOverParcel = 4;

}  // namespace

std::optional<Parcel> ParcelToRide(const ProcessSet& set, const Op& op) {
  const Placement& placement = set.placement();
  const Geometry& geometry = set.segment->geometry();
  if (placement.sites.size() == 1 || geometry.always_exchange || geometry.parcel_bytes == 0 ||
      !ParcelFormat::Suits(op.signature())) {
    return std::nullopt;
  }
  const ParcelFormat format(op.signature(), ParcelFormat::Sums::kOnTheWay);
  const int rank = placement.ranks[set.member];
  const int64_t bytes = format.Bytes(rank, op.rows);
  if (bytes > geometry.parcel_bytes ||
      (!format.Folds() && bytes * placement.size() > kCargoOverParcel * geometry.parcel_bytes)) {
    return std::nullopt;
  }
  Parcel parcel{rank, std::string(bytes, '\0')};
  format.Pack(rank, op.rows, op.operands, parcel.data());
  return parcel;
}

absl::Status FinishFromCargo(const Batch& batch, const ProcessSet& set, Ledger& ledger,
                             Completer& completer) {
  const Item& item = batch.items.front();
  const OpPtr op = ledger.Claim(set.id, item.request->name);
  if (!op) return NeverSubmitted(item);
  op->starts_batch = op->came_as_cargo = true;
  ProvideOutputs(item, set, *op);
  const ParcelFormat format(op->signature(), ParcelFormat::Sums::kOnTheWay);
  const auto parcel_of = [&](int member) {
    return batch.cargo[format.Folds() ? 0 : member].data();
  };
  format.Unpack(set.placement().ranks, set.member, item.rows, parcel_of, op->operands);
  completer.Finish(op, absl::OkStatus());
  return absl::OkStatus();
}

}  // namespace hvd
