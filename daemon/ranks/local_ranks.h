#ifndef HVD_DAEMON_RANKS_LOCAL_RANKS_H_
#define HVD_DAEMON_RANKS_LOCAL_RANKS_H_

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "daemon/exchange/gpu_library.h"
#include "daemon/negotiation/negotiator.h"
#include "daemon/post/post_relay.h"
#include "daemon/ranks/plan_table.h"
#include "daemon/ranks/rank_port.h"
#include "daemon/settings.h"
#include "daemon/timeline/relay.h"
#include "platform/process.h"

namespace hvd {

// A process that has said hello, and waits for its generation.
struct Applicant {
  Fd socket;
  std::shared_ptr<const WatchedProcess> process;
  Hello hello;
};

struct Findings {  // As in hvd_findings.
  uint32_t replica_differences = 0, non_finite = 0;
  float straggler_cost = 0, link_cost = 0;
  std::string latest;
};

struct RankSnapshot {
  int rank = 0;
  pid_t pid = 0;
  bool stopped = false;
  uint64_t collectives = 0, bytes = 0, waited_nanos = 0;  // Since the generation began.
  Blocked waits_for;  // Its name is empty if the rank is not blocked.
  std::chrono::milliseconds waited{};
  std::vector<std::string> recent;  // The names of its last collectives, oldest first.
  Findings findings;
};

// A generation's ranks on this host. Passes what they write on to the negotiator and the schedule
// back to them, keeps their standing plans, and fails the negotiator if a rank is lost. For the
// event loop's thread.
class LocalRanks {
 public:
  struct Context {
    EventLoop& loop;
    GpuLibrary& gpu_library;
    Negotiator& negotiator;
    const HostTree& tree;
    const Settings& settings;
    const Log& log;
    int host;
    TimelineRelay& timeline;
    PostRelay& post;
  };

  LocalRanks(Context context, std::shared_ptr<const HostSegment> segment,
             std::vector<Applicant> applicants);

  void Welcome(int64_t generation, std::shared_ptr<const SetSegment> global_set);
  // Right after Welcome().
  void SharePost(const SharedFd& segment) { SendDescriptor(segment, everybody_); }
  // Deals with all that the ranks have written.
  void Read();
  bool has_unread() const;
  // Whether a thread of some rank is waiting for a collective.
  bool any_waits() const;
  void Flush();
  void Tick();
  void NoticeEnd(const WatchedProcess& process);

  void Deliver(Batch batch);
  void Deliver(Refusal refusal, std::span<const int> local_ranks);
  void Deliver(Overdue overdue, std::span<const int> local_ranks) {
    Send(std::move(overdue), local_ranks);
  }
  // `segment` is null if no member is here.
  void Deliver(SetAdded added, std::shared_ptr<const SetSegment> segment);
  void Deliver(SetFound found);
  void Deliver(SetRemoved removed);
  // For a DevicesChosen, a TestRoute or a DropRoute.
  void DeliverToMembers(int set, const AgentRecord& record);
  void Deliver(AllJoined joined) { Send(joined, everybody_); }
  void Deliver(Shutdown shutdown);
  void Deliver(Mail mail, int local_rank, bool urgent) {
    Send(std::move(mail), {&local_rank, 1}, urgent);
  }
  void Deliver(DeviceMemory memory, std::span<const SharedFd> descriptors,
               std::span<const int> local_ranks);
  bool HasMemberOf(int set) const { return sets_.contains(set); }

  // While standing plans and huddles are not allowed, every collective passes through negotiation.
  void AllowPlans(bool allowed);
  // The last call. Every rank's pending and later collectives fail with `cause`.
  void End(Ending ending, const std::string& cause);
  std::vector<RankSnapshot> Snapshot() const;

 private:
  struct Rank {
    Rank(Applicant applicant, int rank, const HostSegment& segment, int local_rank)
        : who(std::move(applicant)), rank(rank), port(segment, local_rank, who.socket) {}

    Applicant who;
    int rank;
    RankPort port;
    std::optional<EventLoop::Watch> watch;
    // Kept until the GPU library has loaded. The rank's later records wait behind it.
    std::optional<UseDevice> parked;
    int64_t stopped_ticks = 0;
    int64_t refused_ticks = 0;  // For how long the kernel has had no room for its next packet.
  };
  struct Set {
    std::shared_ptr<const SetSegment> segment;
    PlanTable plans;
  };

  void Read(int local_rank);
  void Submit(int local_rank, Item item, Cargo cargo = {});
  void Lose(int local_rank);
  void Flush(Rank& rank);
  void Blame(const Rank& rank, Failure::Kind kind, absl::string_view details);
  void BlameHost(absl::string_view details);
  void CheckStopped(Rank& rank);
  void CheckKernelRoom(Rank& rank);
  absl::StatusOr<std::vector<SharedFd>> DescriptorsOfWelcome() const;
  void AddSet(int id, std::shared_ptr<const SetSegment> segment);
  void AllowHuddles(const SetSegment& segment, bool allowed) const;
  void Resubmit();
  void Send(const AgentRecord& record, std::span<const int> local_ranks, bool urgent = false);
  void SendDescriptor(const SharedFd& descriptor, std::span<const int> local_ranks);
  void FailToShare(const Rank& rank, const absl::Status& error);
  std::string Describe(const Rank& rank) const;

  const Context context_;
  const std::shared_ptr<const HostSegment> segment_;
  std::deque<Rank> ranks_;
  std::vector<int> everybody_;
  std::map<int, Set> sets_;
  PlanTable::Recalls recalls_;
  bool plans_allowed_ = true;
};

// The failure for a process that has ended or has closed its socket.
Failure LossOf(const WatchedProcess& process, Suspect suspect);

}  // namespace hvd

#endif  // HVD_DAEMON_RANKS_LOCAL_RANKS_H_
