// Huddles: how the members of a set within one host agree on a blocking call without their agent.
// Each writes its call on a card and arrives. Once all have, each compares all cards, so all come
// to the same verdict. Until then any member may withdraw, and ask the agent instead.
#ifndef HVD_WINDOW_HUDDLE_H_
#define HVD_WINDOW_HUDDLE_H_

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "proto/huddle_block.h"
#include "proto/request.h"

namespace hvd {

// One member's part in a set's huddles. For one thread at a time, apart from the first three
// methods.
class Huddle {
 public:
  Huddle(HuddleBlock& block, int seat, int seats) : block_(block), seat_(seat), seats_(seats) {}

  // Whether waiting is unlikely to pay, because some member's calls go through the agent.
  bool IsCalledOff() const { return block_.elsewhere.load() > 0 || block_.closed.load(); }
  // Bracket the time in which this member has calls that wait elsewhere. The first returns whether
  // any member is in a huddle, and must be woken to learn of it.
  [[nodiscard]] bool GoElsewhere();
  void ComeBack() { block_.elsewhere.fetch_sub(1); }

  // Returns false if the call does not fit on a card.
  [[nodiscard]] bool WriteCard(const Request& request, std::span<const int64_t> rows);
  // Where to write a parcel of at most Card::kParcelBytes.
  std::byte* PlaceForParcel(int64_t bytes);
  // Returns whether this member was the last.
  bool Arrive() { return block_.arrivals.fetch_add(1) + 1 == Full(); }
  bool AllHaveArrived() const { return block_.arrivals.load() >= Full(); }
  // Fails if all have arrived.
  [[nodiscard]] bool TryWithdraw();

  // These are for when all have arrived. The first gives all members' row counts, one member after
  // the other, unless their requests differ.
  std::optional<std::vector<int64_t>> CompareCards() const;
  const std::byte* parcel_of(int seat) const { return CardOf(seat).parcel; }
  // After this the cards may be overwritten, though not before this member arrives again.
  void Leave();

 private:
  uint64_t Full() const { return (held_ + 1) * seats_; }
  Card& CardOf(int seat) const {
    return reinterpret_cast<Card*>(&block_ + 1)[held_ % 2 * seats_ + seat];
  }

  HuddleBlock& block_;
  const int seat_, seats_;
  uint64_t held_ = 0;  // How many huddles this member has left.
  std::string request_;
  size_t row_count_ = 0;
  std::array<int64_t, 2> parcel_bytes_{};  // Last written on each of its cards.
};

}  // namespace hvd

#endif  // HVD_WINDOW_HUDDLE_H_
