#include "window/huddle.h"

#include <algorithm>
#include <cstring>

#include "proto/wire.h"

namespace hvd {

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

bool Huddle::TryWithdraw() {
  uint64_t arrivals = block_.arrivals.load();
  do {
    if (arrivals >= Full()) return false;
  } while (!block_.arrivals.compare_exchange_weak(arrivals, arrivals - 1));
  return true;
}

std::optional<std::vector<int64_t>> Huddle::CompareCards() const {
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

}  // namespace hvd
