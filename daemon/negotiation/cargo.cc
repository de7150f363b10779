#include "daemon/negotiation/cargo.h"

#include <algorithm>

#include "window/parcels.h"

namespace hvd {

bool IsCargoOf(const Cargo& cargo, const Signature& signature, const RankSet& ranks,
               std::span<const int64_t> rows) {
  if (!ParcelFormat::Suits(signature)) return false;
  const ParcelFormat format(signature, ParcelFormat::Sums::kOnTheWay);
  if (format.Folds()) {
    if (cargo.size() != 1 || !ranks.Contains(cargo[0].rank)) return false;
    const int giver = ranks.Contains(signature.root) ? signature.root : cargo[0].rank;
    return std::ssize(cargo[0].bytes) == format.Bytes(giver, {});
  }
  if (cargo.size() != ranks.size()) return false;
  const size_t per_rank = rows.size() / cargo.size();
  size_t index = 0;
  for (const RankSet::Run& run : ranks.runs()) {
    for (int rank = run.begin; rank < run.end; ++rank, ++index) {
      const int64_t bytes = format.Bytes(rank, rows.subspan(index * per_rank, per_rank));
      if (cargo[index].rank != rank || std::ssize(cargo[index].bytes) != bytes) return false;
    }
  }
  return true;
}

Cargo Consolidate(std::span<Cargo> cargoes, const Signature& signature) {
  const ParcelFormat format(signature, ParcelFormat::Sums::kOnTheWay);
  Cargo all;
  for (Cargo& cargo : cargoes) {
    for (Parcel& parcel : std::exchange(cargo, {})) {
      if (all.empty() || !format.Folds()) {
        all.push_back(std::move(parcel));
      } else if (all[0].bytes.empty()) {
        all[0].bytes = std::move(parcel.bytes);
      } else if (!parcel.bytes.empty()) {
        format.Fold(parcel.data(), all[0].data());
      }
    }
  }
  std::ranges::sort(all, {}, &Parcel::rank);
  return all;
}

}  // namespace hvd
