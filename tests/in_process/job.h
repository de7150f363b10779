// A whole job in one process: real agents and real ranks, as threads, so that the sanitizers see
// both sides of all that they share. Ranks use the C ABI.
#ifndef HVD_TESTS_IN_PROCESS_JOB_H_
#define HVD_TESTS_IN_PROCESS_JOB_H_

#include <functional>
#include <map>
#include <string>
#include <thread>
#include <vector>

#include "hvd/hvd.h"
#include "platform/fd.h"
#include "tests/fakes/stream.h"

namespace hvd::test {

struct Layout {
  int hosts = 1;
  int ranks_per_host = 2;
  // Without spare processors, a lone host's progress threads sleep until somebody waits.
  bool spare_processors = false;
  std::map<std::string, std::string> settings;

  int size() const { return hosts * ranks_per_host; }
};

class Job;

// What one training process would hold. Any number of threads may use its session.
class Rank {
 public:
  Rank(const Job& job, int number) : job_(job), number_(number) { Init(); }
  ~Rank() { hvd_session_free(session_); }

  int number() const { return number_; }
  int size() const { return hvd_session_topology(session_)->size; }
  hvd_session* session() const { return session_; }
  // Two ranks share each fake GPU.
  int gpu() const { return hvd_session_topology(session_)->local_rank / 2; }
  fake::Stream& stream() { return stream_; }

  // Frees the session, and waits for the next generation.
  void Rejoin();
  // Cuts the socket to the agent, which is how an agent sees a rank die.
  void HangUp() const;

 private:
  void Init();

  const Job& job_;
  const int number_;
  fake::Stream stream_;
  hvd_session* session_ = nullptr;
  int socket_ = -1;  // The session owns it.
};

class Job {
 public:
  // Starts the agents.
  explicit Job(Layout layout);

  const Layout& layout() const { return layout_; }
  const std::string& name() const { return name_; }

  // Runs `body` as every rank. Returns how many ranks reached its end. Catch2's macros work on one
  // thread only, so `body` uses Expect().
  int Run(const std::function<void(Rank&)>& body) const;
  // Makes a host's agent end, as the end of hvdrun would.
  void StopAgent(int host) { agents_[host].lifeline.Close(); }

 private:
  struct AgentThread {
    std::jthread thread;
    Fd lifeline;  // Closed before the thread is joined.
  };

  const Layout layout_;
  const std::string name_;
  std::vector<AgentThread> agents_;
};

}  // namespace hvd::test

#endif  // HVD_TESTS_IN_PROCESS_JOB_H_
