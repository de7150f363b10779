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

void Consolidate(Cargo& cargo, const Signature& signature) {
  std::ranges::sort(cargo, {}, &Parcel::rank);
  const ParcelFormat format(signature, ParcelFormat::Sums::kOnTheWay);
  if (!format.Folds()) return;
  Parcel& folded = cargo.front();
  for (Parcel& other : std::span(cargo).subspan(1)) {
    if (folded.bytes.empty()) {
      folded.bytes = std::move(other.bytes);
    } else if (!other.bytes.empty()) {
      format.Fold(other.data(), folded.data());
    }
  }
  cargo.resize(1);
}

}  // namespace hvd
