// Decides who is in each generation. Pure: events and time in, actions out.
//
// A generation forms when every expected worker waits. Each member of the previous one is expected
// until it has come back or has ended, so two generations are never live together.
#ifndef HVD_RENDEZVOUS_MEMBERSHIP_H_
#define HVD_RENDEZVOUS_MEMBERSHIP_H_

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "proto/types.h"
#include "rendezvous/generation.h"
#include "rendezvous/key_table.h"
#include "rendezvous/messages.h"
#include "rendezvous/succession.h"
#include "rendezvous/suspicions.h"

namespace hvd::rendezvous {

struct Policy {
  // Takes `silence` from the value of HVD_SILENCE_TIMEOUT_SECONDS, if that is a longer time.
  void AllowSilence(const std::string& seconds);
  // Takes `reminder` from the settings of the stall warning.
  void RemindLikeStallWarnings(const Variables& environment);

  // In a job that is not elastic, the end of any worker is the end of the membership.
  bool elastic = false;
  // An agent that others wait for is given up after this long without a word.
  Clock::duration silence = std::chrono::seconds(5);
  // How long the launcher's word of a worker's exit waits for that of the worker's own agent, which
  // knows whether something else went wrong first.
  Clock::duration report_grace = std::chrono::seconds(2);
  // How often the launcher hears whom the others wait for, if ever.
  std::optional<Clock::duration> reminder;
  // The rest is for elastic jobs.
  int min_size = 1;
  std::optional<int> reset_limit;
  // How long workers wait for a generation.
  Clock::duration patience = std::chrono::seconds(600);
};

class Membership {
 public:
  // `nonce` is random, and every generation's nonce is made from it. The workers of a subset are
  // numbered from 0, and `subset` gives the launcher's id for each.
  Membership(Policy policy, std::string nonce, std::vector<int64_t> subset = {})
      : policy_(policy), nonce_(std::move(nonce)), subset_(std::move(subset)) {}

  bool IsSubsetWith(int64_t worker) const { return std::ranges::count(subset_, worker) > 0; }

  // From agents. `host` needs no workers or ranks.
  void Connect(AgentId agent, Host host, Clock::time_point now,
               uint32_t protocol = kProtocolVersion);
  void Handle(AgentId agent, const Request& request, Clock::time_point now, Actions& out);
  void Disconnect(AgentId agent, Actions& out);

  // From the launcher, whose ids only grow. The first call names the workers of the first
  // generation. Those of a later call join the job once all of them have arrived. If they are
  // `awaited`, the next generation does not form without them.
  void Add(const std::vector<int64_t>& workers, bool awaited = false);
  // From now on the job outlives its workers. Its size so far becomes its minimum.
  void BecomeElastic() { policy_.elastic = true; }
  // These workers leave when their generation ends, but the last holder of the job's state stays
  // until it has passed that on.
  void Retire(const std::vector<int64_t>& workers, Actions& out);
  // Undoes Retire(), unless the worker has left already.
  void Reinstate(int64_t worker, Actions& out);
  // These workers' processes are gone, or soon will be. With `failed`, their generation fails too.
  void End(const std::vector<int64_t>& workers, const Failure& cause, bool failed, Actions& out);
  // No generation will form again, and workers that ask for one get an error with `code`. The
  // running generation is left alone.
  void Abandon(const Failure& cause, Actions& out,
               absl::StatusCode code = absl::StatusCode::kAborted);

  // To be called about once per heartbeat period, or more often.
  void Tick(Clock::time_point now, Actions& out);

 private:
  struct Agent {
    Host host;
    Clock::time_point heard;
    uint32_t protocol = 0;
    bool said_goodbye = false;
    bool member = false;  // Of the latest generation.
  };
  struct Worker {
    std::optional<AgentId> agent;
    int64_t batch = 0;     // Which call of Add() named it.
    bool expected = true;  // The next generation waits for it.
    bool veteran = false;  // It has been in a generation.
    bool waiting = false;
    bool retiring = false;
    bool awaits_state = false;  // It says that its state is missing, or differs from the others'.
    Variables settings;

    bool holds_state() const { return veteran && !awaits_state; }
  };

  void OnReport(AgentId agent, const Report& report, Clock::time_point now, Actions& out);
  void OnArrive(AgentId agent, const Arrive& arrive, Actions& out);
  void OnDepart(AgentId agent, const Depart& depart, Actions& out);
  void StartNextProgram(Actions& out);
  void OnGetKey(AgentId agent, const GetKey& get, Actions& out);
  absl::Status Check(AgentId agent, const Arrive& arrive) const;
  void SetWaiting(Worker& worker, bool waiting);
  void Remove(int64_t id, const absl::Status& reason, Actions& out);
  void Refuse(AgentId agent, int64_t worker, const absl::Status& reason, Actions& out) const;
  // `cause` needs no suspect if it is about each of the workers in turn.
  void GiveUp(const std::vector<int64_t>& workers, const Failure& cause, Actions& out);
  void JudgeAbsent(Clock::duration waited, Actions& out);
  bool DropSuspect(Actions& out);
  void FailOnLaunchersWord(const Failure& cause, Actions& out);
  void Fail(const Failure& cause, Actions& out);
  void Broadcast(const Notice& notice, Actions& out) const;
  void Advance(Actions& out);
  void ReleaseRetirees(Actions& out);
  int CountReady() const;
  void AdmitCompleteBatches(Actions& out);
  void Form(Actions& out);
  std::vector<int64_t> WorkersOf(AgentId agent) const;
  int64_t LauncherId(int64_t worker) const;
  // Adds the launcher's ids to suspects that an agent has named by their ranks.
  Failure WithWorkers(Failure failure) const;

  Policy policy_;
  std::string nonce_;
  std::vector<int64_t> subset_;
  std::map<AgentId, Agent> agents_;
  std::map<int64_t, Worker> workers_;
  std::map<int64_t, absl::Status> removed_;
  int64_t batches_ = 0;  // Stays 0 without a launcher.
  int waiting_ = 0;
  bool has_newcomers_ = false;  // While false, every worker is expected.
  bool has_retirees_ = false;   // While false, no worker is retiring.
  int size_ = 0;                // The size that a static membership's workers agree on.
  absl::Status verdict_;        // Unless OK, why no generation will form again.
  int64_t generation_ = 0;
  std::shared_ptr<const Generation> latest_;
  std::vector<int64_t> worker_of_rank_;
  std::optional<Failure> failure_;  // The first cause, once the latest generation has failed.
  bool has_departure_ = false;      // A rank has shut the latest generation down.
  // An exit that only the launcher has reported so far, and when it stops waiting for the agent.
  std::optional<std::pair<Failure, Clock::time_point>> unconfirmed_exit_;
  std::optional<Agent> first_agent_;  // The first whose worker was accepted. It sets the protocol.
  // Whether that worker asked for encryption, and its description.
  std::optional<std::pair<bool, std::string>> first_choice_;
  KeyTable keys_;
  std::optional<Clock::time_point> last_tick_;
  std::optional<Clock::time_point> waiting_since_;
  Clock::duration reminded_{};  // How long the wait was at the last reminder.
  Clock::time_point formed_;
  std::optional<Clock::duration> stall_limit_;  // From the latest generation's settings.
  Suspicions suspicions_;
  Succession succession_;
};

}  // namespace hvd::rendezvous

#endif  // HVD_RENDEZVOUS_MEMBERSHIP_H_
