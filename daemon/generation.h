#ifndef HVD_DAEMON_GENERATION_H_
#define HVD_DAEMON_GENERATION_H_

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "daemon/dispatcher.h"
#include "daemon/exchange/engine_reaper.h"
#include "daemon/exchange/loop_gate.h"
#include "daemon/tree/neighbours.h"
#include "daemon/tree/peer_names.h"
#include "daemon/tree/probes.h"
#include "daemon/vigil.h"
#include "rendezvous/client.h"
#include "rendezvous/name_keys.h"

namespace hvd {

struct GenerationSnapshot {
  int64_t number = 0;
  std::vector<std::string> hosts;
  int host = 0, size = 0;
  std::vector<RankSnapshot> ranks;  // The local ones. None once the generation has ended.
};

// The life of one generation on one host. It starts the negotiator, the neighbours, the ranks, the
// engine and the dispatcher, runs them, and tells everybody how the generation has ended. For the
// event loop's thread.
class LiveGeneration {
 public:
  struct Context {
    EventLoop& loop;
    std::shared_ptr<GpuLibrary> gpu_library;
    EngineReaper& reaper;
    std::shared_ptr<RendezvousClient> rendezvous;
    std::string token;
    bool probe = false;              // Whether the previous generation had lost_unknown_peer().
    std::optional<TlsKey> tree_key;  // If the job is encrypted.
  };

  // Takes over `applicants`, which are this host's ranks in order, unless it fails.
  static absl::StatusOr<std::unique_ptr<LiveGeneration>> Start(const Context& context,
                                                               const Generation& generation,
                                                               int host,
                                                               std::vector<Applicant>& applicants);
  ~LiveGeneration() { RetireEngine(); }

  int64_t number() const { return number_; }
  bool ended() const { return !ranks_; }
  // Whether it has ended with a broken connection of which a library has not named the peer.
  bool lost_unknown_peer() const { return lost_unknown_peer_; }

  // Does all that can be done. Returns whether the loop may sleep, in which case ranks will wake
  // it.
  bool Work();
  void Tick();
  void ExcuseStalls() { negotiator_.ExcuseStalls(); }
  void Adopt(const Greeting& greeting, TreeSocket socket) {
    neighbours_.Adopt(greeting, std::move(socket));
  }
  void NoticeEnd(const WatchedProcess& process);
  void NoticeHostUpdates(uint32_t updates);
  void NoticeName(int host, const std::string& name) { peer_names_.Learn(host, name); }
  // Blame() is for a failure that was found on this host, and Fail() for one that was reported to
  // it.
  void Blame(Failure failure);
  void Fail(Failure failure);

  // Whether the end of this generation has given that process an error.
  bool WasTold(pid_t pid) const;
  GenerationSnapshot Snapshot() const;

 private:
  LiveGeneration(const Context& context, const Generation& generation, int host, Settings settings);

  absl::Status StartEngine(const std::string& address, std::shared_ptr<const PostSegment> post);
  absl::Status StartTimeline();
  void StartPost();
  void OnMail(int neighbour, Mail mail);
  absl::StatusOr<std::unique_ptr<Autotune>> StartAutotune();
  // A later generation of an elastic job must not overwrite the files of an earlier one.
  std::string OwnPath(const std::string& path) const;
  // Returns whether anything was delivered.
  bool Act();
  void OnPeer(const PeerEvent& event);
  void OnEngineError(const absl::Status& error);
  Failure HostError(const absl::Status& error) const;
  void End(Ending ending, const Failure& cause);
  void Report(Ending ending, const Failure& cause);
  void RetireEngine();

  const Context context_;
  const int64_t number_;
  const int host_;
  const std::string secret_;
  const Settings settings_;
  const std::shared_ptr<const HostTree> tree_;
  const Log log_;
  const std::shared_ptr<LoopGate> gate_;
  Negotiator negotiator_;
  Symptoms symptoms_;
  Vigil vigil_;
  PeerNames peer_names_{*tree_, [this](int host) {
                          context_.rendezvous->Send(rendezvous::GetKey{number_, NameKey(host)});
                        }};
  std::optional<Probes> probes_;
  bool lost_unknown_peer_ = false;
  // These outlive the generation's end: the links to pass its cause on, and the rest for WasTold().
  Neighbours neighbours_;
  std::shared_ptr<const HostSegment> segment_;
  std::vector<pid_t> rank_pids_;

  std::optional<EventLoop::Watch> signal_watch_;
  std::optional<TimelineRelay> timeline_;
  std::optional<PostRelay> post_;
  std::optional<LocalRanks> ranks_;
  std::unique_ptr<Engine> engine_;
  std::optional<Dispatcher> dispatcher_;
};

}  // namespace hvd

#endif  // HVD_DAEMON_GENERATION_H_
