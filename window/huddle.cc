#include "window/huddle.h"

#include <algorithm>
#include <cstring>

#include "proto/wire.h"

namespace hvd {
namespace {

constexpr int kMostPrefetchedCards = 4;

template <bool for_writing>
#if defined(__x86_64__)
[[gnu::target("prfchw")]]  // Processors without this instruction take it for a no-op.
#endif
void Prefetch(const Card& card, int64_t parcel_bytes) {
  __builtin_prefetch(&card, for_writing);
  for (int64_t at = 0; at < parcel_bytes; at += 64)
    __builtin_prefetch(card.parcel + at, for_writing);
}

}  // namespace

bool Huddle::GoElsewhere() {
  block_.elsewhere.fetch_add(1);
  return block_.arrivals.load() % seats_ != 0;
}

bool Huddle::WriteCard(const Request& request, std::span<const int64_t> rows) {
  request_.clear();
  wire::Inline sharing;
  wire::Writer(request_, sharing)(request);
  if (request_.size() + rows.size_bytes() > Card::kCallBytes) return false;
  row_count_ = rows.size();
  Card& card = CardOf(seat_);
  card.request_bytes = request_.size();
  char* after_request = std::ranges::copy(request_, card.call).out;
  if (!rows.empty()) std::memcpy(after_request, rows.data(), rows.size_bytes());
  return true;
}

std::byte* Huddle::PlaceForParcel(int64_t bytes) {
  parcel_bytes_[held_ % 2] = bytes;
  return CardOf(seat_).parcel;
}

bool Huddle::TryWithdraw() {
  uint64_t arrivals = block_.arrivals.load();
  do {
    if (arrivals >= Full()) return false;
  } while (!block_.arrivals.compare_exchange_weak(arrivals, arrivals - 1));
  return true;
}

std::optional<std::vector<int64_t>> Huddle::CompareCards() const {
  // The parcels are needed next, and are probably as long as this member's.
  for (int seat = 0; seat < std::min(seats_, kMostPrefetchedCards); ++seat) {
    if (seat != seat_) Prefetch</*for_writing=*/false>(CardOf(seat), parcel_bytes_[held_ % 2]);
  }
  std::vector<int64_t> rows(row_count_ * seats_);
  for (int seat = 0; seat < seats_; ++seat) {
    const Card& card = CardOf(seat);
    if (card.request_bytes != request_.size() ||
        std::memcmp(card.call, request_.data(), request_.size()) != 0) {
      return std::nullopt;
    }
    if (row_count_ == 0) continue;
    std::memcpy(&rows[seat * row_count_], card.call + request_.size(),
                row_count_ * sizeof(int64_t));
  }
  return rows;
}

void Huddle::Leave() {
  ++held_;
  // Everybody has finished with the next card. Taking it back from their caches now keeps that wait
  // out of the next call.
  Prefetch</*for_writing=*/true>(CardOf(seat_), parcel_bytes_[held_ % 2]);
}

}  // namespace hvd
