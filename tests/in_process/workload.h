// Collectives whose results each rank can work out by itself, and random programs made of them.
#ifndef HVD_TESTS_IN_PROCESS_WORKLOAD_H_
#define HVD_TESTS_IN_PROCESS_WORKLOAD_H_

#include <future>
#include <string>
#include <vector>

#include "tests/in_process/job.h"

namespace hvd::test {

struct Set {
  int id = HVD_GLOBAL_PROCESS_SET;
  std::vector<int> ranks;
};
Set GlobalSet(const Rank& rank);

// The same on all members.
struct Collective {
  hvd_kind kind = HVD_ALLREDUCE;
  std::string name;  // Empty for none.
  hvd_reduce_op op = HVD_SUM;
  int tensors = 1;
  int64_t rows = 100;
  int root = 0;
  bool on_gpu = false;
  int salt = 0;    // Varies the values, so that a result left from an earlier call is wrong.
  int joined = 0;  // Ranks below this one are in join(), and count as zeros.
};

// How a rank waits for a result. Each manner makes other threads do the work.
enum class Manner { kAtOnce, kLater, kPolling, kTwoThreads, kCallback };

// One rank's submission of a collective.
class Call {
 public:
  Call(Rank& rank, const Set& set, Collective collective, Manner manner = Manner::kAtOnce);
  Call(const Call&) = delete;
  ~Call() { hvd_op_free(op_); }

  // Waits for the outcome. If that is HVD_OK, aborts unless every element of the result is right.
  hvd_status Finish();

 private:
  hvd_status Wait();
  int64_t Split(int from, int to) const;
  std::vector<float> Input(int rank, int tensor) const;
  std::vector<float> Reduced(int tensor) const;
  std::vector<float> Expected(int tensor) const;

  Rank& rank_;
  const Set& set_;
  const Collective collective_;
  const Manner manner_;
  bool in_place_ = false;
  std::vector<std::vector<float>> inputs_;
  hvd_op* op_ = nullptr;
  hvd_status submitted_ = HVD_OK;
  std::future<void> called_back_;
};

// Bursts of random collectives. All members must run the same program, on any thread.
struct Program {
  int seed = 0;
  int bursts = 0;
  // With a prefix, a few names keep coming back and now and then change shape, so standing plans
  // are granted, used and revoked. Each rank then submits a burst in an order of its own.
  std::string prefix;
  bool on_gpu = false;
};
// Stops at the first outcome that is not HVD_OK, and returns it.
hvd_status RunProgram(Rank& rank, const Set& set, const Program& program);

// Carries out a join or a change of process sets, and returns hvd_op_value().
int Control(const Rank& rank, hvd_kind kind, const Set& set = {});

void ExpectStatus(hvd_status got, hvd_status wanted, int line = __builtin_LINE());

}  // namespace hvd::test

#endif  // HVD_TESTS_IN_PROCESS_WORKLOAD_H_
