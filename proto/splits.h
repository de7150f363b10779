// The row counts of an alltoall. In full they are one for each pair of members. So in a large set,
// agents keep one count for each sender, as long as every sender's splits are even.
#ifndef HVD_PROTO_SPLITS_H_
#define HVD_PROTO_SPLITS_H_

#include <algorithm>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

namespace hvd {

// Sets up to this size always have their splits in full.
inline constexpr int kMostMembersWithFullSplits = 64;

// Whether one sender gives all members the same number of rows.
inline bool AreEven(std::span<const int64_t> splits) {
  return std::ranges::adjacent_find(splits, std::not_equal_to()) == splits.end();
}

// Turns one count for each sender into one for each sender and member.
inline std::vector<int64_t> FullSplits(std::span<const int64_t> by_sender, size_t members) {
  std::vector<int64_t> full;
  full.reserve(by_sender.size() * members);
  for (const int64_t rows : by_sender) full.insert(full.end(), members, rows);
  return full;
}

// Reads the rows of a scheduled alltoall, in either form.
class Splits {
 public:
  Splits(std::span<const int64_t> rows, int members) : rows_(rows), members_(members) {}

  bool by_sender() const { return rows_.size() == members_; }
  int64_t Rows(int from, int to) const { return rows_[by_sender() ? from : from * members_ + to]; }

 private:
  std::span<const int64_t> rows_;
  size_t members_;
};

}  // namespace hvd

#endif  // HVD_PROTO_SPLITS_H_
