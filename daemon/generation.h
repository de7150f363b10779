#ifndef HVD_DAEMON_GENERATION_H_
#define HVD_DAEMON_GENERATION_H_

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "daemon/autotune/autotune.h"
#include "daemon/exchange/engine.h"
#include "daemon/ranks/local_ranks.h"
#include "daemon/tree/tree_link.h"
#include "rendezvous/client.h"

namespace hvd {

struct GenerationSnapshot {
  int64_t number = 0;
  std::vector<std::string> hosts;
  int host = 0, size = 0;
  std::vector<RankSnapshot> ranks;  // The local ones. None once the generation has ended.
};

// One generation on one host. It joins the negotiator to the ranks, the neighbours and the engine.
// For the event loop's thread.
class LiveGeneration {
 public:
  struct Context {
    EventLoop& loop;
    GpuLibrary& gpu_library;
    std::shared_ptr<RendezvousClient> rendezvous;
    std::string token;
  };

  // Takes over `applicants`, which are this host's ranks in order, unless it fails.
  static absl::StatusOr<std::unique_ptr<LiveGeneration>> Start(const Context& context,
                                                               const Generation& generation,
                                                               int host,
                                                               std::vector<Applicant>& applicants);

  int64_t number() const { return number_; }
  bool ended() const { return !ranks_; }

  // Does all that can be done. Returns whether the loop may sleep, from which ranks will wake it.
  bool Work();
  void Tick();
  void Adopt(const Greeting& greeting, Fd socket);
  void NoticeEnd(const WatchedProcess& process);
  void NoticeHostUpdates(uint32_t updates);
  void Fail(const std::string& cause);
  GenerationSnapshot Snapshot() const;
  const std::string& host_name() const { return tree_->names()[host_]; }

 private:
  LiveGeneration(const Context& context, const Generation& generation, int host, Settings settings);

  absl::Status StartEngine(const std::string& address, std::vector<pid_t> rank_pids);
  absl::Status StartTimeline();
  absl::Status StartAutotune();
  // A later generation of an elastic job must not overwrite the files of an earlier one.
  std::string OwnPath(const std::string& path) const;
  void Link(const Generation& generation);
  // From any thread. The task is dropped if the generation has ended by then.
  void Post(std::function<void()> task);
  void Act();
  absl::Status Deliver(Negotiator::Delivery& delivery);
  absl::Status ChooseDevices(DevicesChosen chosen);
  void Tune(const Batch& batch);
  void Suspect(const absl::Status& error);
  void End(Ending ending, const std::string& cause);

  const Context context_;
  const int64_t number_;
  const int host_;
  const std::string secret_;
  const Settings settings_;
  const std::shared_ptr<const HostTree> tree_;
  const Log log_;
  Negotiator negotiator_;
  std::map<int, TreeLink> links_;  // They outlive the end, to pass its cause on.
  const std::shared_ptr<bool> running_ = std::make_shared<bool>(true);

  std::shared_ptr<const HostSegment> segment_;
  std::optional<EventLoop::Watch> signal_watch_;
  std::optional<TimelineRelay> timeline_;
  std::unique_ptr<Autotune> autotune_;  // Only at the root, if at all.
  std::optional<LocalRanks> ranks_;
  std::unique_ptr<Engine> engine_;
  std::string shutdown_message_;
  bool noted_no_nccl_ = false;
  // A back end's error, and the tick at which it becomes the cause if no better one has come.
  std::optional<std::pair<std::string, int64_t>> suspicion_;
  std::jthread reaper_;
};

}  // namespace hvd

#endif  // HVD_DAEMON_GENERATION_H_
