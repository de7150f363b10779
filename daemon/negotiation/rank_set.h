#ifndef HVD_DAEMON_NEGOTIATION_RANK_SET_H_
#define HVD_DAEMON_NEGOTIATION_RANK_SET_H_

#include <span>
#include <string>
#include <vector>

#include "absl/container/inlined_vector.h"

namespace hvd {

// Ranks, kept as runs. A subtree of hosts is usually one run, however many ranks it has.
class RankSet {
 public:
  struct Run {
    int begin = 0, end = 0;

    bool operator==(const Run&) const = default;
    static void Fields(auto& self, auto& visit) { visit(self.begin, self.end); }
  };

  RankSet() = default;
  static RankSet Of(int rank) { return Range(rank, rank + 1); }
  static RankSet Range(int begin, int end);
  static RankSet Of(std::span<const int> ascending);

  bool empty() const { return runs_.empty(); }
  int size() const;
  std::span<const Run> runs() const { return runs_; }
  bool Contains(int rank) const;
  bool Contains(const RankSet& other) const;
  std::vector<int> List() const;
  // Such as "rank 2" or "ranks 0-3, 7".
  std::string Describe() const;

  RankSet& operator|=(const RankSet& other);
  RankSet operator-(const RankSet& other) const;
  RankSet operator&(const RankSet& other) const { return *this - (*this - other); }
  bool operator==(const RankSet&) const = default;

  bool IsValid() const;
  static void Fields(auto& self, auto& visit) { visit(self.runs_); }

 private:
  // `run` must begin no earlier than the last.
  void Append(Run run);

  absl::InlinedVector<Run, 1> runs_;  // Ascending, with a gap between any two.
};

}  // namespace hvd

#endif  // HVD_DAEMON_NEGOTIATION_RANK_SET_H_
