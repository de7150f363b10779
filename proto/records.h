// What a rank and its agent tell each other.
#ifndef HVD_PROTO_RECORDS_H_
#define HVD_PROTO_RECORDS_H_

#include <array>
#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "proto/request.h"
#include "proto/wire.h"

namespace hvd {

// An absl::Status as a record. client/api/c_api.cc maps its codes to the C ABI's.
struct Outcome {
  int code = 0;
  std::string message;

  static Outcome Of(const absl::Status& status) {
    return {status.raw_code(), std::string(status.message())};
  }
  absl::Status status() const { return {static_cast<absl::StatusCode>(code), message}; }
  static void Fields(auto& self, auto& visit) { visit(self.code, self.message); }
};

// The ways in which tensors on GPUs can meet. docs/gpu.md compares them.
enum class GpuRoute : uint8_t {
  kPeer,        // In a host, through each other's GPUs. Between hosts, by NCCL.
  kPeerPinned,  // In a host, likewise. Between hosts, through pinned memory.
  kNccl,        // Between any two GPUs, by NCCL.
  kPinned,      // Everywhere through pinned memory.
};
inline constexpr std::array kGpuRouteNames = {"peer", "peer-pinned", "nccl", "pinned"};
constexpr const char* NameOf(GpuRoute route) { return kGpuRouteNames[static_cast<size_t>(route)]; }

// The handshake, on the socket. -------------------------------------------------------------------

struct Variable {
  std::string name, value;
  static void Fields(auto& self, auto& visit) { visit(self.name, self.value); }
};

struct Hello {
  uint32_t protocol = kProtocolVersion;  // First, so that any version can read this field.
  std::string job, token, subset, host;
  std::string rendezvous_host;  // Empty for a job of one agent.
  int rendezvous_port = 0;
  std::string credentials;  // For a standing rendezvous.
  int64_t worker = 0;
  int size = 1;
  bool elastic = false;
  std::vector<int> cpus;
  std::vector<Variable> variables;

  static void Fields(auto& self, auto& visit) {
    visit(self.protocol, self.job, self.token, self.subset, self.host, self.rendezvous_host,
          self.rendezvous_port, self.credentials, self.worker, self.size, self.elastic, self.cpus,
          self.variables);
  }
};

// The sizes of windows. Ranks and agents share these, and so compute the same layouts.
struct Geometry {
  int64_t slice_bytes = 0;         // What a rank sums in one step, if the set is within its host.
  int depth = 0;                   // Steps in such a window.
  int64_t chunk_bytes = 0;         // What hosts exchange in one step.
  int64_t device_chunk_bytes = 0;  // What one step holds of tensors on a GPU.
  bool always_exchange = false;    // Even a set with one site goes through its back end.
  int64_t parcel_bytes = 0;        // The most that a rank sends along the agents' tree.

  static void Fields(auto& self, auto& visit) {
    visit(self.slice_bytes, self.depth, self.chunk_bytes, self.device_chunk_bytes,
          self.always_exchange, self.parcel_bytes);
  }
};

// The agent's answer to a Hello. Unless it is a refusal, three descriptors come with it: the host's
// segment, the agent's signal and the table of hosts (window/host_table.h). The next packet has the
// descriptor of the global set's segment.
struct Welcome {
  Outcome outcome;  // First, so that every version can read a refusal.
  int64_t generation = 0;
  int rank = 0, size = 0;
  Geometry geometry;
  bool crowded = false;  // The host has more ranks than processors.
  int agent_pid = 0;
  int64_t silence_ms = 0;  // A rank gives up on an agent that has not ticked for this long.

  static void Fields(auto& self, auto& visit) {
    visit(self.outcome, self.generation, self.rank, self.size, self.geometry, self.crowded,
          self.agent_pid, self.silence_ms);
  }
};

// From a rank, on its submission ring. ------------------------------------------------------------

// A request and its row counts (see Signature::RowsPerMember). A submitted item has one member's
// counts. A scheduled item has those of all members, one member after the other, except that an
// alltoall in a large set may have the short form of proto/splits.h.
struct Item {
  RequestPtr request;
  std::vector<int64_t> rows;
  static void Fields(auto& self, auto& visit) { visit(self.request, self.rows); }
};

// What one rank gives to a small collective (see window/parcels.h), or the sum of what several do.
struct Parcel {
  int rank = 0;  // The lowest of them.
  std::string bytes;

  std::byte* data() { return reinterpret_cast<std::byte*>(bytes.data()); }
  const std::byte* data() const { return reinterpret_cast<const std::byte*>(bytes.data()); }
  static void Fields(auto& self, auto& visit) { visit(self.rank, self.bytes); }
};
// Parcels in the order of their ranks.
using Cargo = std::vector<Parcel>;

struct ItemWithParcel {
  Item item;
  Parcel parcel;
  static void Fields(auto& self, auto& visit) { visit(self.item, self.parcel); }
};

struct Leave {};

// Precedes the rank's first request for tensors on a GPU.
struct UseDevice {
  std::string uuid;
  bool under_mps = false;
  static void Fields(auto& self, auto& visit) { visit(self.uuid, self.under_mps); }
};

// How one phase of a route's trial went for one rank. It travels on to the root. An agent that
// fails in a trial reports that in the name of one of its ranks.
struct RouteVerdict {
  enum class Phase : uint8_t {
    kIdle,  // The rank's GPU has finished its earlier work.
    kOpen,
    kTest,
  };

  int rank = 0;  // Filled in by the agent.
  int set = kGlobalSet;
  int64_t trial = 0;
  Phase phase = Phase::kOpen;
  Outcome outcome;
  static void Fields(auto& self, auto& visit) {
    visit(self.rank, self.set, self.trial, self.phase, self.outcome);
  }
};

inline constexpr int kAnyRank = -1;

// A thread has long been waiting for this collective. An empty name says that the wait is over.
struct Blocked {
  int set = kGlobalSet;
  std::string name, location;
  bool on_message = false;  // It is a send or a receive, for which `peer` has made no call.
  int peer = kAnyRank;
  static void Fields(auto& self, auto& visit) {
    visit(self.set, self.name, self.location, self.on_message, self.peer);
  }
};

// An encoded envelope (proto/post.h) for a rank on another host. The agents pass it on, and the
// addressee finds it on its schedule ring.
struct Mail {
  int from = 0, to = 0;
  std::string envelope;
  static void Fields(auto& self, auto& visit) { visit(self.from, self.to, self.envelope); }
};

// The rank can't go on, and so neither can the generation.
struct Abort {
  std::string cause;
  static void Fields(auto& self, auto& visit) { visit(self.cause); }
};

// Starts or stops the timeline. Only rank 0 sends it, and the agent answers in the HostBlock.
struct SetTimeline {
  std::string path;  // Empty to stop.
  bool mark_cycles = false;
  static void Fields(auto& self, auto& visit) { visit(self.path, self.mark_cycles); }
};

// For the timeline: a collective that this rank has finished. Times are those of SteadyNanos().
struct OpTimes {
  int set = kGlobalSet;
  std::string name;
  Kind kind = Kind::kBarrier;
  int members_here = 0;
  int tensor_count = 0;
  TensorSpec first_tensor;
  bool on_device = false, starts_batch = false, refused = false, came_as_cargo = false;
  int64_t submitted = 0, scheduled = 0, finished = 0;

  bool IsValid() const { return static_cast<int>(kind) < kKindCount; }
  static void Fields(auto& self, auto& visit) {
    visit(self.set, self.name, self.kind, self.members_here, self.tensor_count, self.first_tensor,
          self.on_device, self.starts_batch, self.refused, self.came_as_cargo, self.submitted,
          self.scheduled, self.finished);
  }
};

using RankRecord = std::variant<Item, Leave, UseDevice, Blocked, Abort, SetTimeline, OpTimes,
                                RouteVerdict, ItemWithParcel, Mail>;

// The schedule: from the root to every agent, and on to the ranks that an entry concerns. ---------

// How the autotuner wants a batch exchanged between hosts. With no chunk size, the settings hold.
struct Pace {
  int64_t chunk_bytes = 0;
  int64_t tree_threshold_bytes = 0;

  bool IsValid() const { return chunk_bytes >= 0 && chunk_bytes % 64 == 0; }
  static void Fields(auto& self, auto& visit) {
    visit(self.chunk_bytes, self.tree_threshold_bytes);
  }
};

// Collectives that are carried out together. All have the same set, kind, operation and factors.
struct Batch {
  std::vector<Item> items;
  Pace pace;
  // No bytes move: the batch only tells the members the size of one large result. Each allocates
  // its outputs, and submits the collective again with `outputs_reserved`.
  bool sizes_only = false;
  // For tensors on GPUs: another set may have used the members' windows since this set last did.
  bool follows_other_set = false;
  // If every member's parcel came with its request: all that the members need to finish the batch's
  // one collective, without a window.
  Cargo cargo;

  const Request& first() const { return *items.front().request; }
  bool IsValid() const { return !items.empty(); }
  static void Fields(auto& self, auto& visit) {
    visit(self.items, self.pace, self.sizes_only, self.follows_other_set, self.cargo);
  }
};

struct Refusal {
  int set = kGlobalSet;
  std::string name;
  Outcome outcome;
  static void Fields(auto& self, auto& visit) { visit(self.set, self.name, self.outcome); }
};

struct AllJoined {
  int last_rank = 0;
  static void Fields(auto& self, auto& visit) { visit(self.last_rank); }
};

// Each member first gets a packet on its socket, with the descriptor of the set's segment.
struct SetAdded {
  int set = 0;
  std::vector<int> ranks;
  bool asked_alone = false;  // One rank asked by itself. A SetFound follows, to answer it.
  static void Fields(auto& self, auto& visit) { visit(self.set, self.ranks, self.asked_alone); }
};

// Answers the one rank that has asked for a set on its own.
struct SetFound {
  int rank = 0;
  int set = 0;
  Outcome outcome;
  static void Fields(auto& self, auto& visit) { visit(self.rank, self.set, self.outcome); }
};

struct SetRemoved {
  int set = 0;
  static void Fields(auto& self, auto& visit) { visit(self.set); }
};

// Before a set's first batch of tensors on GPUs, a route is put on trial. This opens it.
struct DevicesChosen {
  int set = kGlobalSet;
  std::vector<std::string> uuids;  // By member.
  bool have_nccl = false;          // Whether the agents of all members have NCCL.
  GpuRoute route = GpuRoute::kPinned;
  int64_t trial = 0;  // Never reused within a generation.

  bool IsValid() const { return static_cast<size_t>(route) < kGpuRouteNames.size(); }
  static void Fields(auto& self, auto& visit) {
    visit(self.set, self.uuids, self.have_nccl, self.route, self.trial);
  }
};

// All members have opened the set's route, and are to reduce a tensor whose sum they know.
struct TestRoute {
  int set = kGlobalSet;
  static void Fields(auto& self, auto& visit) { visit(self.set); }
};

// The set's route has failed its trial.
struct DropRoute {
  int set = kGlobalSet;
  static void Fields(auto& self, auto& visit) { visit(self.set); }
};

// Tells the ranks that have long been waiting for a collective who has not submitted it.
struct Overdue {
  int set = kGlobalSet;
  std::string name;
  std::string missing;  // Such as "rank 2 on host b".
  static void Fields(auto& self, auto& visit) { visit(self.set, self.name, self.missing); }
};

// Nothing more will be scheduled.
struct Shutdown {
  std::string message;
  static void Fields(auto& self, auto& visit) { visit(self.message); }
};

// From an agent to its own ranks alone. -----------------------------------------------------------

// From now on the members may repeat this collective without the agent.
struct PlanGranted {
  int slot = 0;
  uint16_t epoch = 0;
  Item item;
  static void Fields(auto& self, auto& visit) { visit(self.slot, self.epoch, self.item); }
};

// The rank was waiting at a plan that is now revoked. Its collective counts as submitted.
struct PlanRecalled {
  int set = kGlobalSet;
  int slot = 0;
  uint16_t epoch = 0;
  static void Fields(auto& self, auto& visit) { visit(self.set, self.slot, self.epoch); }
};

// The agent has opened its part of a route. The descriptors came first, each in a packet on the
// rank's socket: the lane's shared memory, then the windows on GPUs, by seat.
struct DeviceMemory {
  int set = kGlobalSet;
  int64_t trial = 0;
  int descriptors = 0;
  static void Fields(auto& self, auto& visit) { visit(self.set, self.trial, self.descriptors); }
};

using AgentRecord = std::variant<Batch, Refusal, AllJoined, SetAdded, SetRemoved, DevicesChosen,
                                 Shutdown, PlanGranted, PlanRecalled, DeviceMemory, SetFound,
                                 TestRoute, DropRoute, Mail, Overdue>;

// Joins and changes of process sets have no user's name, and are matched under these.
inline constexpr char kJoinName[] = "join.noname";
inline constexpr char kSetChangeName[] = "process_set";
inline constexpr char kSetSearchName[] = "find_process_set";
// A search under this name is libhvd's own, for the route on which two ranks send each other GPU
// tensors. Programs never see such a set, it counts towards no limit, and no SetFound follows.
inline constexpr char kPairSetName[] = "find_pair";
constexpr bool IsPairSet(int id) { return id > kMaxProcessSets; }

}  // namespace hvd

#endif  // HVD_PROTO_RECORDS_H_
