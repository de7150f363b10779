// What neighbours in the tree of agents tell each other.
#ifndef HVD_DAEMON_NEGOTIATION_MESSAGES_H_
#define HVD_DAEMON_NEGOTIATION_MESSAGES_H_

#include <chrono>
#include <string>
#include <variant>
#include <vector>

#include "daemon/negotiation/rank_set.h"
#include "daemon/timeline/record.h"
#include "proto/failure.h"
#include "proto/records.h"

namespace hvd {

// Agents count time in their own ticks, so an agent that was itself held up blames nobody.
inline constexpr std::chrono::milliseconds kTick{250};

// Up the tree. ------------------------------------------------------------------------------------

// These ranks have all made the same request. `rows` holds their row counts, one rank after the
// other.
struct Claim {
  RequestPtr request;
  RankSet ranks;
  std::vector<int64_t> rows;
  static void Fields(auto& self, auto& visit) { visit(self.request, self.ranks, self.rows); }
};

// Every member in the subtree has submitted this name, or has joined. More than one claim means
// that they disagree.
struct Ready {
  absl::InlinedVector<Claim, 1> claims;
  int64_t clashes_seen = 0;  // Tells whether this message crossed a Clash on its way.
  Cargo cargo;  // Empty unless there is one claim, and all its ranks have sent their parcels.

  const Request& request() const { return *claims.front().request; }
  bool IsValid() const { return !claims.empty(); }
  static void Fields(auto& self, auto& visit) { visit(self.claims, self.clashes_seen, self.cargo); }
};

// Every rank in the subtree has joined.
struct Joined {
  int last_rank = 0;
  static void Fields(auto& self, auto& visit) { visit(self.last_rank); }
};

struct Leaving {
  int rank = 0;
  static void Fields(auto& self, auto& visit) { visit(self.rank); }
};

struct RankDevice {
  int rank = 0;
  std::string uuid;
  bool have_nccl = false;
  bool prefers_nccl = false;  // To pinned memory between hosts: there is RDMA, or MPS.
  static void Fields(auto& self, auto& visit) {
    visit(self.rank, self.uuid, self.have_nccl, self.prefers_nccl);
  }
};

// This rank alone asks for a set of these ranks.
struct SetWanted {
  int rank = 0;
  std::vector<int> ranks;
  bool is_pair_set = false;  // See kPairSetName.
  static void Fields(auto& self, auto& visit) { visit(self.rank, self.ranks, self.is_pair_set); }
};

// Both ways. --------------------------------------------------------------------------------------

// A collective that only some members have submitted.
struct Stall {
  int set = kGlobalSet;
  std::string name;
  RankSet ranks;  // The ranks that have submitted it.
  bool needs_every_rank = false;
  int64_t ticks = 0;
  int peer = kAnyRank;  // For a send or a receive: the only member that is missing.
  static void Fields(auto& self, auto& visit) {
    visit(self.set, self.name, self.ranks, self.needs_every_rank, self.ticks, self.peer);
  }
};

// These ranks are blocked on a collective that has not been scheduled.
struct Wait {
  int set = kGlobalSet;
  std::string name, location;
  RankSet ranks;
  bool on_message = false;  // On a send or a receive, instead.
  static void Fields(auto& self, auto& visit) {
    visit(self.set, self.name, self.location, self.ranks, self.on_message);
  }
};

// The heartbeat, once a tick. Upwards it carries what has been stuck in the subtree for a while.
struct Pulse {
  std::vector<Stall> stalls;
  std::vector<Wait> waits;  // Only the first few.
  RankSet blocked, joined;
  static void Fields(auto& self, auto& visit) {
    visit(self.stalls, self.waits, self.blocked, self.joined);
  }
};

// A Failure, from proto/failure.h, travels both ways too.

// Down the tree. ----------------------------------------------------------------------------------

// Refuses a collective that not all members have submitted, because the others are blocked on
// another kind under the same name.
struct Clash {
  Refusal refusal;
  static void Fields(auto& self, auto& visit) { visit(self.refusal); }
};

// What the root's own ranks give to a small collective. See swap.h.
struct RootHalf {
  Ready half;
  static void Fields(auto& self, auto& visit) { visit(self.half); }
};

// Nothing more will be scheduled, because this rank has left. Ranks get it as a Shutdown.
struct Closing {
  int rank = 0;
  std::string host;  // The name of the rank's host, which only the root is sure to know.
  static void Fields(auto& self, auto& visit) { visit(self.rank, self.host); }
};

// All ranks have done all that was scheduled before the Closing.
struct Finished {};

using Entry = std::variant<Batch, Refusal, Clash, AllJoined, SetAdded, SetRemoved, DevicesChosen,
                           Closing, Finished, SetFound, TestRoute, DropRoute, Overdue>;

using Message = std::variant<Pulse, Ready, Entry, Joined, Leaving, RankDevice, Failure, SetWanted,
                             TimelineMessage, RouteVerdict, RootHalf, Mail>;

}  // namespace hvd

#endif  // HVD_DAEMON_NEGOTIATION_MESSAGES_H_
