#ifndef HVD_DAEMON_NEGOTIATION_MERGER_H_
#define HVD_DAEMON_NEGOTIATION_MERGER_H_

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "daemon/negotiation/messages.h"

namespace hvd {

// Gathers, name by name, what one agent's sources have submitted, until all of them have. A source
// is a local rank or the subtree of a child.
class Merger {
 public:
  struct Pending {
    Ready ready;                         // Passed on once it is complete.
    RequestPtr request;                  // From the first source to submit.
    absl::InlinedVector<bool, 16> seen;  // By source.
    int absent = 0;                      // Sources with a member that has yet to submit.
    std::vector<Cargo> cargoes;          // By source, once one has sent any.
    bool offered = false;
    bool lacks_cargo = false;  // Some source has sent none.
    bool complete = false;
    int64_t since = 0;
  };

  explicit Merger(std::vector<RankSet> sources);

  void AddSet(int set, RankSet members);
  void RemoveSet(int set) { sets_.erase(set); }
  // Null if there is no such set.
  const RankSet* members(int set) const;
  bool HasMember(int source, int set) const { return !sets_.at(set).by_source[source].empty(); }
  const RankSet& ranks_of(int source) const { return sources_[source]; }

  // Both append the collectives that have become complete. An error means that the source has
  // broken the protocol.
  absl::Status Add(int source, Ready ready, int64_t tick, std::vector<Ready>& complete);
  absl::Status Join(int source, std::vector<Ready>& complete);
  // If only the last source is absent, and the others agree and have sent their parcels: a copy of
  // all that they have sent. The name then counts as `offered`.
  std::optional<Ready> MakeOffer(const Request& request);
  bool joined(int source) const { return joined_[source]; }
  int joined_count() const { return joined_count_; }
  void EndJoin();

  const Pending* Find(int set, const std::string& name) const;
  // The schedule has dealt with the name, which may now be used again.
  std::optional<Pending> Forget(int set, const std::string& name);
  void ForgetAll();

  // The incomplete collectives that have waited for at least the given number of ticks.
  std::vector<Stall> Stalls(int64_t tick, int64_t age) const;

 private:
  struct Set {
    RankSet members;
    int size = 0;
    std::vector<RankSet> by_source;
    int sources = 0;  // How many have a member of the set.
    absl::flat_hash_map<std::string, Pending> pending;
  };

  static absl::Status Check(const Set& set, int source, const Ready& ready);
  void CompleteIfDue(Pending& pending, std::vector<Ready>& complete) const;

  const std::vector<RankSet> sources_;
  std::map<int, Set> sets_;
  std::vector<bool> joined_;
  int joined_count_ = 0;
};

}  // namespace hvd

#endif  // HVD_DAEMON_NEGOTIATION_MERGER_H_
