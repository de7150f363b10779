#ifndef HVD_DAEMON_AGENT_H_
#define HVD_DAEMON_AGENT_H_

#include <list>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "daemon/generation.h"
#include "daemon/node/job_monitor.h"
#include "daemon/tree/doorway.h"

namespace hvd {

// Serves one job on one host: admits its processes, registers them with the rendezvous, and runs
// each generation that forms.
class Agent {
 public:
  // With a valid `lifeline`, the agent runs until that pipe is closed, and otherwise until its last
  // rank ends. A '1' on the pipe says that a rank of the job is at a breakpoint, until a '0' comes.
  Agent(Fd listener, Fd lifeline);
  ~Agent();

  void Run();

 private:
  // A process that has connected, and is in no generation yet.
  struct Caller {
    explicit Caller(Applicant applicant = {}) : applicant(std::move(applicant)) {}

    Applicant applicant;
    std::optional<EventLoop::Watch> watch;
    bool waiting = false;  // The rendezvous has been told that it waits for a generation.
  };
  using Callers = std::list<Caller>;
  struct Process {
    std::shared_ptr<const WatchedProcess> watched;
    std::optional<EventLoop::Watch> watch;
    std::optional<int64_t> worker;
  };

  bool Done() const;
  void HearSupervisor();
  void Tick();
  void NoticeEndedProcesses(bool watched_too);
  void Accept();
  std::shared_ptr<const WatchedProcess> Watch(pid_t pid);
  void OnProcessEnd(pid_t pid);
  void Hear(Callers::iterator caller);
  absl::Status Admit(Caller& caller, absl::string_view bytes);
  absl::Status CheckEncryption(const Hello& hello);
  absl::Status Register(const Hello& hello);
  RendezvousEvents EventsForLoop();
  void StartGeneration(const Generation& generation);
  bool Offer(const Greeting& greeting, TreeSocket& socket);
  Callers::iterator FindWaiting(int64_t worker);
  void Refuse(Callers::iterator caller, const absl::Status& reason);

  EventLoop loop_;
  // Declared early, so that the agent has closed all its connections before it waits for engines.
  EngineReaper reaper_;
  const Fd listener_, lifeline_;
  EventLoop::Watch listener_watch_;
  std::optional<EventLoop::Watch> lifeline_watch_;
  bool launcher_gone_ = false;
  bool debugging_ = false;

  Callers callers_;
  std::map<pid_t, Process> processes_;
  std::optional<Hello> first_hello_;
  std::vector<int> cpus_;  // Those on which any of the ranks so far may run.
  std::string address_;
  std::optional<TlsKey> tree_key_;
  std::optional<Doorway> doorway_;
  std::shared_ptr<RendezvousClient> rendezvous_;
  absl::Status rendezvous_lost_;
  const std::shared_ptr<GpuLibrary> gpu_library_ = std::make_shared<GpuLibrary>(loop_);
  std::unique_ptr<LiveGeneration> generation_;
  std::unique_ptr<JobMonitor> monitor_;
};

}  // namespace hvd

#endif  // HVD_DAEMON_AGENT_H_
