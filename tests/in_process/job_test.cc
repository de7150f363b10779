// Whole jobs as threads of one process, chiefly for TSan and ASan. Every result is checked.
#include "tests/in_process/job.h"

#include <catch2/catch.hpp>
#include <climits>
#include <list>
#include <optional>

#include "platform/settings.h"
#include "tests/backends/sites.h"
#include "tests/in_process/workload.h"

namespace hvd::test {
namespace {

// Between them, the layouts use every thread and every way of waking one.
Layout EachLayout() {
  const std::vector<Layout> layouts = {
      {.ranks_per_host = 4},
      {.ranks_per_host = 3, .spare_processors = true},
      {.ranks_per_host = 2, .settings = {{"HVD_FORCE_EXCHANGE", "1"}, {"HVD_GPU_ROUTE", "peer"}}},
      {.hosts = 2, .ranks_per_host = 2}};
  return layouts[GENERATE(0, 1, 2, 3)];
}

// --rng-seed chooses other programs.
int Seed(int offset) { return static_cast<int>(Catch::rngSeed() % 10'000) * 100 + offset; }

// Runs named programs on two more threads for as long as it lives, or until the session ends.
class Load {
 public:
  Load(Rank& rank, int bursts, hvd_status wanted = HVD_OK, bool on_gpu = false) {
    for (const int index : {0, 1}) {
      const Program program{Seed(index), bursts, index ? "b" : "a", on_gpu && index == 0};
      threads_.emplace_back([&rank, program, wanted] {
        ExpectStatus(RunProgram(rank, GlobalSet(rank), program), wanted);
      });
    }
  }

 private:
  std::vector<std::jthread> threads_;
};

void RunUnnamed(Rank& rank, int seed, int bursts, bool on_gpu = false) {
  ExpectStatus(RunProgram(rank, GlobalSet(rank), {Seed(seed), bursts, "", on_gpu}), HVD_OK);
}

// A rank's shutdown would fail what the others have yet to submit.
void AwaitOthers(Rank& rank) {
  const Collective barrier{.kind = HVD_BARRIER, .name = "end", .tensors = 0};
  ExpectStatus(Call(rank, GlobalSet(rank), barrier).Finish(), HVD_OK);
}

void AddUseAndRemoveSets(Rank& rank, bool on_gpu) {
  for (int left_out = 0; left_out < rank.size(); ++left_out) {
    Set set = GlobalSet(rank);
    std::erase(set.ranks, left_out);
    set.id = Control(rank, HVD_ADD_PROCESS_SET, set);
    std::optional<Call> unmatched;
    if (rank.number() != left_out) {
      ExpectStatus(RunProgram(rank, set, {Seed(10 + left_out), 5, "set", on_gpu}), HVD_OK);
      if (set.ranks.size() > 1 && rank.number() == set.ranks[0]) {
        unmatched.emplace(rank, set, Collective{.name = "unmatched"}, Manner::kCallback);
      }
    }
    Control(rank, HVD_REMOVE_PROCESS_SET, set);
    if (unmatched) ExpectStatus(unmatched->Finish(), HVD_MISMATCH);
  }
}

TEST_CASE("several threads of each rank submit and wait at once") {
  const Job job(EachLayout());
  CHECK(job.layout().size() == job.Run([](Rank& rank) {
    const Load load(rank, 40);
    RunUnnamed(rank, 2, 20);
  }));
}

TEST_CASE("blocking calls take their shortcuts, with and without other calls in flight") {
  const Job job(EachLayout());
  CHECK(job.layout().size() == job.Run([](Rank& rank) {
    constexpr std::array kKinds = {HVD_ALLREDUCE, HVD_ALLGATHER, HVD_BROADCAST, HVD_ALLTOALL};
    std::optional<Load> load;
    for (int step = 0; step < 80; ++step) {
      if (step == 40) load.emplace(rank, 5);
      const Collective call{.kind = kKinds[step % 4], .rows = step % 5 ? 4 : 900, .salt = step};
      ExpectStatus(Call(rank, GlobalSet(rank), call, Manner::kAtOnce).Finish(), HVD_OK);
    }
  }));
}

// Sends to the next rank, and receives from any.
void PassOn(Rank& rank, int64_t tag, int64_t length) {
  const int previous = (rank.number() + rank.size() - 1) % rank.size();
  std::vector<int32_t> sent(length, rank.number()), received(length, -1);
  const hvd_tensor from{sent.data(), &length, nullptr, 1, HVD_INT32, HVD_CPU};
  const hvd_tensor into{received.data(), &length, nullptr, 1, HVD_INT32, HVD_CPU};
  const int next = (rank.number() + 1) % rank.size();
  const hvd_message send{.struct_size = sizeof(send), .tensor = &from, .peer = next, .tag = tag};
  const hvd_message receive{
      .struct_size = sizeof(receive), .tensor = &into, .peer = HVD_ANY_RANK, .tag = tag};
  std::array<hvd_op*, 2> ops{};
  ExpectStatus(hvd_send(rank.session(), &send, &ops.front()), HVD_OK);
  ExpectStatus(hvd_receive(rank.session(), &receive, &ops.back()), HVD_OK);
  for (hvd_op* op : ops) ExpectStatus(hvd_wait(op, 60'000), HVD_OK);
  Expect(hvd_op_value(ops.back()) == previous && received == std::vector(length, previous),
         "the previous rank's tensor");
  for (hvd_op* op : ops) hvd_op_free(op);
}

TEST_CASE("two threads of each rank pass messages round, under load") {
  const Job job(EachLayout());
  CHECK(job.layout().size() == job.Run([](Rank& rank) {
    {
      const Load load(rank, 5);
      const auto pass = [&](int64_t tag) {
        for (const int64_t length : {0, 3, 2048, 2049, 150'000, 7}) PassOn(rank, tag, length);
      };
      const std::jthread first(pass, 1), second(pass, 2);
    }
    AwaitOthers(rank);
  }));
}

TEST_CASE("process sets come and go under load") {
  const Job job(EachLayout());
  CHECK(job.layout().size() == job.Run([](Rank& rank) {
    const Load load(rank, 15);
    std::jthread finder([&] {
      Set ends{.ranks = {0, rank.size() - 1}};
      if (!std::ranges::count(ends.ranks, rank.number())) return;
      ends.id = Control(rank, HVD_FIND_PROCESS_SET, ends);
      ExpectStatus(RunProgram(rank, ends, {Seed(3), 10, "ends"}), HVD_OK);
    });
    AddUseAndRemoveSets(rank, /*on_gpu=*/false);
    finder.join();
    AwaitOthers(rank);
  }));
}

TEST_CASE("the timeline starts and stops under load") {
  Layout layout = EachLayout();
  layout.settings["HOROVOD_TIMELINE"] = "DYNAMIC";
  const Job job(layout);
  const std::string path = Setting("TEST_TMPDIR", "/tmp") + "/" + job.name() + ".json";
  CHECK(layout.size() == job.Run([&](Rank& rank) {
    const Load load(rank, 15);
    for (const int round : {0, 1}) {
      ExpectStatus(hvd_start_timeline(rank.session(), path.c_str(), round), HVD_OK);
      RunUnnamed(rank, round, 5);
      ExpectStatus(hvd_stop_timeline(rank.session()), HVD_OK);
    }
    AwaitOthers(rank);
  }));
  CHECK_THAT(Must(ReadFile(path)), Catch::Contains("noname."));
  std::remove(path.c_str());
}

TEST_CASE("ranks join one after the other, while the rest repeat a collective") {
  const Job job(EachLayout());
  CHECK(job.layout().size() == job.Run([](Rank& rank) {
    constexpr int kStepsPerRank = 4;
    const Set all = GlobalSet(rank);
    for (const Manner manner : {Manner::kAtOnce, Manner::kCallback}) {
      for (int step = 0; step < (rank.number() + 1) * kStepsPerRank; ++step) {
        const Collective sum{.name = "sum", .salt = step, .joined = step / kStepsPerRank};
        ExpectStatus(Call(rank, all, sum, manner).Finish(), HVD_OK);
      }
      Expect(Control(rank, HVD_JOIN) == rank.size() - 1, "the last rank to join last");
    }
  }));
}

TEST_CASE("a standing plan gives way to a mismatch and to a late rank") {
  const Job job({.ranks_per_host = 3, .spare_processors = GENERATE(false, true)});
  CHECK(3 == job.Run([](Rank& rank) {
    const Load load(rank, 15);
    const Set all = GlobalSet(rank);
    for (int step = 0; step < 20; ++step) {
      const bool mismatched = step % 6 == 4;
      const bool odd_one = rank.number() == step / 6;
      // The agent revokes a plan at which ranks have waited for two ticks.
      if (step == 15 && odd_one) std::this_thread::sleep_for(std::chrono::milliseconds(800));
      const Collective sum{.name = "sum", .rows = mismatched && odd_one ? 7 : 8, .salt = step};
      ExpectStatus(Call(rank, all, sum).Finish(), mismatched ? HVD_MISMATCH : HVD_OK);
    }
  }));
}

TEST_CASE("more requests than a ring holds are in flight") {
  const Job job(EachLayout());
  CHECK(job.layout().size() == job.Run([](Rank& rank) {
    const Set all = GlobalSet(rank);
    std::list<Call> calls;
    for (int index = 0; index < 150; ++index) {
      const std::string name = std::string(1000, 'n') + std::to_string(index);
      calls.emplace_back(rank, all, Collective{.name = name, .rows = 2, .salt = index},
                         Manner::kLater);
    }
    for (Call& call : calls) ExpectStatus(call.Finish(), HVD_OK);
  }));
}

TEST_CASE("tensors on GPUs mix with tensors in host memory") {
  const Job job(EachLayout());
  CHECK(job.layout().size() == job.Run([](Rank& rank) {
    const Load load(rank, 10, HVD_OK, /*on_gpu=*/true);
    RunUnnamed(rank, 4, 5, /*on_gpu=*/true);
    // The sets share the ranks' windows with the load.
    AddUseAndRemoveSets(rank, /*on_gpu=*/true);
    AwaitOthers(rank);
  }));
}

// When a generation fails, GPUs stop waiting for each other and run what is queued on data that
// nobody will use. Those races are intended, so only ASan sees a failure with GPUs.
#ifdef __SANITIZE_THREAD__
constexpr bool kFailWithGpus = false;
#else
constexpr bool kFailWithGpus = true;
#endif

TEST_CASE("a rank leaves or dies in mid-flight, and the next generation works") {
  const Job job(EachLayout());
  CHECK(job.layout().size() == job.Run([](Rank& rank) {
    for (int generation = 0; generation < 4; ++generation) {
      {
        const bool dies = generation % 2 == 1;
        const bool on_gpu = generation >= 2 && (!dies || kFailWithGpus);
        const Load load(rank, INT_MAX, dies ? HVD_FAILED : HVD_SHUT_DOWN, on_gpu);
        const hvd_status status = RunProgram(rank, GlobalSet(rank), {Seed(5), 3, "last"});
        // Only the victim is sure to get here before the end.
        if (rank.number() == generation % rank.size()) {
          ExpectStatus(status, HVD_OK);
          dies ? rank.HangUp() : hvd_shutdown(rank.session());
        }
      }
      rank.Rejoin();
    }
    RunUnnamed(rank, 6, 2);
  }));
}

TEST_CASE("an agent ends in mid-flight") {
  Job job(EachLayout());
  CHECK(job.layout().size() == job.Run([&](Rank& rank) {
    const Load load(rank, INT_MAX, HVD_FAILED);
    const hvd_status status = RunProgram(rank, GlobalSet(rank), {Seed(7), 5, "last"});
    if (rank.number() != 0) return;
    ExpectStatus(status, HVD_OK);
    job.StopAgent(job.layout().hosts - 1);
  }));
}

}  // namespace
}  // namespace hvd::test
