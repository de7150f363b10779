// The parcels that ride with a small collective's requests: up the tree, where they are summed or
// collected, and down again with its batch. So it takes one pass between hosts, and no exchange.
#ifndef HVD_DAEMON_NEGOTIATION_CARGO_H_
#define HVD_DAEMON_NEGOTIATION_CARGO_H_

#include <span>

#include "daemon/negotiation/rank_set.h"
#include "proto/records.h"

namespace hvd {

// Whether the cargo is exactly what those ranks have to give. `rows` are theirs, and are as many as
// the signature says.
bool IsCargoOf(const Cargo& cargo, const Signature& signature, const RankSet& ranks,
               std::span<const int64_t> rows);

// Moves the cargoes into one. Sums are made from left to right, so consolidating the first few
// beforehand changes no bit.
Cargo Consolidate(std::span<Cargo> cargoes, const Signature& signature);

}  // namespace hvd

#endif  // HVD_DAEMON_NEGOTIATION_CARGO_H_
