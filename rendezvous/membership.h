// Decides who is in each generation. Pure: events and time in, actions out.
//
// A generation forms when every expected worker waits. Each member of the previous one is expected
// until it has come back or has ended, so two generations are never live together.
#ifndef HVD_RENDEZVOUS_MEMBERSHIP_H_
#define HVD_RENDEZVOUS_MEMBERSHIP_H_

#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "rendezvous/generation.h"
#include "rendezvous/key_table.h"
#include "rendezvous/messages.h"
#include "rendezvous/suspicions.h"

namespace hvd::rendezvous {

struct Policy {
  // Takes `silence` from the value of HVD_SILENCE_TIMEOUT_SECONDS, if that is a longer time.
  void AllowSilence(const std::string& seconds);
  // Takes `reminder` from the settings of the stall warning.
  void RemindLikeStallWarnings(const Variables& environment);

  // Otherwise the end of any worker is the end of the membership.
  bool elastic = false;
  // An agent that others wait for is given up after this long without a word.
  Clock::duration silence = std::chrono::seconds(5);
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
  // `nonce` is random, and every generation's is made from it.
  Membership(Policy policy, std::string nonce) : policy_(policy), nonce_(std::move(nonce)) {}

  // From agents. `host` needs no workers or ranks.
  void Connect(AgentId agent, Host host, Clock::time_point now);
  void Handle(AgentId agent, const Request& request, Clock::time_point now, Actions& out);
  void Disconnect(AgentId agent, Actions& out);

  // From the launcher, whose ids only grow. The first call names the first generation. The workers
  // of a later one are announced, and then expected, when all of them have arrived.
  void Add(const std::vector<int64_t>& workers);
  // They leave when their generation does.
  void Retire(const std::vector<int64_t>& workers, Actions& out);
  // Their processes are gone, or soon will be. `failed` also fails the generation they are in.
  void End(const std::vector<int64_t>& workers, const std::string& cause, bool failed,
           Actions& out);
  // No generation will form again. The running one is left alone.
  void Abandon(const absl::Status& reason, Actions& out);

  // To be called about once per heartbeat period, or more often.
  void Tick(Clock::time_point now, Actions& out);

 private:
  struct Agent {
    Host host;
    Clock::time_point heard;
    bool said_goodbye = false;
    bool member = false;  // Of the latest generation.
  };
  struct Worker {
    std::optional<AgentId> agent;
    int64_t batch = 0;     // Which call of Add() named it.
    bool expected = true;  // The next generation waits for it.
    bool veteran = false;  // It has been in a generation, and so holds the job's state.
    bool waiting = false;
    bool retiring = false;
    Variables settings;
  };

  void OnReport(AgentId agent, const Report& report, Clock::time_point now, Actions& out);
  void OnArrive(AgentId agent, const Arrive& arrive, Actions& out);
  void OnDepart(AgentId agent, const Depart& depart, Actions& out);
  absl::Status Check(AgentId agent, const Arrive& arrive) const;
  void SetWaiting(Worker& worker, bool waiting);
  void Remove(int64_t id, const absl::Status& reason, Actions& out);
  void GiveUp(const std::vector<int64_t>& workers, const std::string& cause, Actions& out);
  void JudgeAbsent(Clock::duration waited, Actions& out);
  bool DropSuspect(Actions& out);
  void Fail(const std::string& cause, Actions& out);
  void Broadcast(const Notice& notice, Actions& out) const;
  void Advance(Actions& out);
  void AdmitCompleteBatches(Actions& out);
  void Form(Actions& out);
  std::vector<int64_t> WorkersOf(AgentId agent) const;

  Policy policy_;
  std::string nonce_;
  std::map<AgentId, Agent> agents_;
  std::map<int64_t, Worker> workers_;
  std::map<int64_t, absl::Status> removed_;
  int64_t batches_ = 0;  // 0 without a launcher.
  int waiting_ = 0;
  bool has_newcomers_ = false;  // If not, every worker is expected.
  int size_ = 0;                // Of a static membership: what those who wait agree on.
  absl::Status verdict_;        // Unless OK, why no generation will form again.
  int64_t generation_ = 0;
  bool failed_ = false;
  KeyTable keys_;
  std::optional<Clock::time_point> last_tick_;
  std::optional<Clock::time_point> waiting_since_;
  Clock::duration reminded_{};  // How long the wait was at the last reminder.
  Clock::time_point formed_;
  std::optional<Clock::duration> stall_limit_;  // The latest generation's.
  Suspicions suspicions_;
};

}  // namespace hvd::rendezvous

#endif  // HVD_RENDEZVOUS_MEMBERSHIP_H_
