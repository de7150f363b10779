#include "tests/in_process/workload.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <list>
#include <numeric>
#include <random>

#include "tests/backends/sites.h"

namespace hvd::test {
namespace {

constexpr int64_t kColumns = 3;
// Only a hang takes this long.
constexpr int kPatienceMs = 60'000;

Collective Draw(std::mt19937& random, const Set& set, bool on_gpu) {
  constexpr std::array kKinds = {HVD_ALLREDUCE, HVD_ALLREDUCE,     HVD_ALLREDUCE, HVD_ALLGATHER,
                                 HVD_BROADCAST, HVD_REDUCESCATTER, HVD_ALLTOALL,  HVD_BARRIER};
  constexpr std::array kOps = {HVD_SUM, HVD_AVERAGE, HVD_MAX, HVD_ADASUM};
  const bool has_adasum = set.id == HVD_GLOBAL_PROCESS_SET && std::has_single_bit(set.ranks.size());
  Collective drawn{.kind = kKinds[random() % kKinds.size()], .on_gpu = on_gpu};
  drawn.op = kOps[random() % (drawn.kind != HVD_ALLREDUCE ? 2 : has_adasum ? 4 : 3)];
  drawn.tensors = drawn.kind == HVD_BARRIER ? 0 : drawn.kind == HVD_ALLTOALL ? 1 : 1 + random() % 2;
  drawn.rows = 1 + random() % (random() % 2 ? 10 : 1000);
  drawn.root = set.ranks[random() % set.ranks.size()];
  return drawn;
}

}  // namespace

Set GlobalSet(const Rank& rank) {
  Set set{.ranks = std::vector<int>(rank.size())};
  std::iota(set.ranks.begin(), set.ranks.end(), 0);
  return set;
}

void ExpectStatus(hvd_status got, hvd_status wanted, int line) {
  Expect(
      got == wanted,
      "status " + std::to_string(wanted) + ", not " + std::to_string(got) + ": " + hvd_last_error(),
      line);
}

Call::Call(Rank& rank, const Set& set, Collective collective, Manner manner)
    : rank_(rank), set_(set), collective_(std::move(collective)), manner_(manner) {
  const Collective& it = collective_;
  in_place_ = (it.kind == HVD_ALLREDUCE || it.kind == HVD_BROADCAST) && it.salt % 2 == 0;
  std::vector<hvd_tensor> tensors;
  std::array<int64_t, 2> shape = {0, kColumns};
  for (int tensor = 0; tensor < it.tensors; ++tensor) {
    std::vector<float>& input = inputs_.emplace_back(Input(rank.number(), tensor));
    shape[0] = std::ssize(input) / kColumns;
    tensors.push_back(
        {input.data(), shape.data(), nullptr, 2, HVD_FLOAT32, it.on_gpu ? rank.gpu() : HVD_CPU});
  }
  std::vector<int64_t> splits;
  for (const int to : set.ranks) splits.push_back(Split(rank.number(), to));

  hvd_request request{.struct_size = sizeof(request),
                      .kind = it.kind,
                      .process_set = set.id,
                      .name = it.name.empty() ? nullptr : it.name.c_str(),
                      .tensor_count = it.tensors,
                      .inputs = tensors.data(),
                      .outputs = in_place_ ? tensors.data() : nullptr,
                      .reduce_op = it.op,
                      .prescale = 1,
                      .postscale = 1,
                      .root_rank = it.root,
                      .values = splits.data(),
                      .value_count = static_cast<int32_t>(splits.size()),
                      .stream = &rank.stream(),
                      .flags = manner == Manner::kAtOnce ? HVD_WILL_WAIT : 0};
  using Promise = std::promise<void>;
  if (manner == Manner::kCallback) {
    auto* promise = new Promise;
    called_back_ = promise->get_future();
    request.context = promise;
    request.on_done = [](hvd_op* op, void* context) {
      Expect(hvd_wait(op, 0) != HVD_PENDING, "a callback only for what has finished");
      std::unique_ptr<Promise>(static_cast<Promise*>(context))->set_value();
    };
  }
  submitted_ = hvd_submit(rank.session(), &request, &op_);
  if (submitted_ != HVD_OK) delete static_cast<Promise*>(request.context);
}

hvd_status Call::Wait() {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::milliseconds(kPatienceMs);
  if (manner_ == Manner::kCallback) {
    if (called_back_.wait_until(deadline) != std::future_status::ready) return HVD_PENDING;
  } else if (manner_ == Manner::kPolling) {
    while (hvd_wait(op_, 0) == HVD_PENDING && std::chrono::steady_clock::now() < deadline) {
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
  } else {
    std::jthread second;
    if (manner_ == Manner::kTwoThreads) second = std::jthread(hvd_wait, op_, kPatienceMs);
    return hvd_wait(op_, kPatienceMs);
  }
  return hvd_wait(op_, 0);
}

hvd_status Call::Finish() {
  if (submitted_ != HVD_OK) return submitted_;
  hvd_status status = Wait();
  const std::string what =
      "\"" + collective_.name + "\" of kind " + std::to_string(collective_.kind);
  Expect(status != HVD_PENDING, "an end to " + what);
  if (collective_.on_gpu) {
    ExpectStatus(hvd_op_order_stream(op_, &rank_.stream()), HVD_OK);
    rank_.stream().Synchronize();
    if (status == HVD_OK) status = hvd_session_check(rank_.session());
  }
  if (status != HVD_OK) return status;

  for (int tensor = 0; tensor < collective_.tensors; ++tensor) {
    std::span<const float> result = inputs_[tensor];
    if (hvd_tensor output{}; !in_place_) {
      ExpectStatus(hvd_op_output(op_, tensor, &output), HVD_OK);
      result = {static_cast<float*>(output.data), static_cast<size_t>(output.shape[0] * kColumns)};
    }
    const auto near = [](float a, float b) { return std::abs(a - b) < 1e-3; };
    Expect(std::ranges::equal(result, Expected(tensor), near), "the right result of " + what);
  }
  return HVD_OK;
}

int64_t Call::Split(int from, int to) const { return collective_.rows / 2 + (from + 2 * to) % 3; }

std::vector<float> Call::Input(int rank, int tensor) const {
  int64_t rows = collective_.rows;
  if (collective_.kind == HVD_ALLGATHER) rows += rank;
  if (collective_.kind == HVD_ALLTOALL) {
    rows = 0;
    for (const int to : set_.ranks) rows += Split(rank, to);
  }
  // The Adasum of equal tensors is that tensor.
  const int start = collective_.salt + 5 * tensor + (collective_.op == HVD_ADASUM ? 0 : 37 * rank);
  std::vector<float> values(rows * kColumns);
  int next = start;
  for (float& value : values) value = static_cast<float>(1 + next++ % 101);
  return values;
}

std::vector<float> Call::Reduced(int tensor) const {
  std::vector<float> result(collective_.rows * kColumns);
  const float divisor = collective_.op == HVD_SUM ? 1 : static_cast<float>(set_.ranks.size());
  for (const int rank : set_.ranks) {
    if (rank < collective_.joined) continue;
    std::ranges::transform(result, Input(rank, tensor), result.begin(), [&](float sum, float next) {
      return collective_.op == HVD_MAX ? std::max(sum, next) : sum + next / divisor;
    });
  }
  return result;
}

std::vector<float> Call::Expected(int tensor) const {
  if (collective_.kind == HVD_ALLREDUCE) return Reduced(tensor);
  if (collective_.kind == HVD_BROADCAST) return Input(collective_.root, tensor);
  std::vector<float> result;
  const auto append = [&](const std::vector<float>& from, int64_t first_row, int64_t rows) {
    const auto first = from.begin() + first_row * kColumns;
    result.insert(result.end(), first, first + rows * kColumns);
  };
  const int64_t member = std::ranges::find(set_.ranks, rank_.number()) - set_.ranks.begin();
  if (collective_.kind == HVD_REDUCESCATTER) {
    const auto [each, extra] = std::div(collective_.rows, std::ssize(set_.ranks));
    append(Reduced(tensor), member * each + std::min(member, extra), each + (member < extra));
    return result;
  }
  for (const int from : set_.ranks) {
    if (collective_.kind == HVD_ALLGATHER) {
      append(Input(from, tensor), 0, collective_.rows + from);
    } else {
      int64_t first_row = 0;
      for (int earlier = 0; earlier < member; ++earlier)
        first_row += Split(from, set_.ranks[earlier]);
      append(Input(from, tensor), first_row, Split(from, rank_.number()));
    }
  }
  return result;
}

hvd_status RunProgram(Rank& rank, const Set& set, const Program& program) {
  std::mt19937 common(program.seed), own(program.seed * 1000 + rank.number());
  const bool named = !program.prefix.empty();
  std::vector<Collective> repertoire(4);
  for (int burst = 0; burst < program.bursts; ++burst) {
    std::vector<Collective> chosen;
    for (int index = 0; index < repertoire.size(); ++index) {
      Collective& collective = repertoire[index];
      if (burst == 0 || !named || common() % 8 == 0) collective = Draw(common, set, program.on_gpu);
      if (common() % 8 == 0) collective.rows += 1;
      if (named || collective.kind == HVD_BARRIER) {
        collective.name = program.prefix + std::to_string(index);
      }
      collective.salt = static_cast<int>(common() % 1000);
      if (common() % 3 != 0) chosen.push_back(collective);
    }
    if (named) std::ranges::shuffle(chosen, own);

    const auto manner = static_cast<Manner>(own() % (static_cast<int>(Manner::kCallback) + 1));
    std::list<Call> calls;
    for (const Collective& collective : chosen) {
      const bool too_early = manner == Manner::kAtOnce && &collective != &chosen.back();
      calls.emplace_front(rank, set, collective, too_early ? Manner::kLater : manner);
    }
    hvd_status outcome = HVD_OK;
    for (Call& call : calls) outcome = std::max(outcome, call.Finish());
    if (outcome != HVD_OK) return outcome;
  }
  return HVD_OK;
}

int Control(const Rank& rank, hvd_kind kind, const Set& set) {
  const std::vector<int64_t> ranks(set.ranks.begin(), set.ranks.end());
  const hvd_request request{.struct_size = sizeof(request),
                            .kind = kind,
                            .process_set = set.id,
                            .values = ranks.data(),
                            .value_count = static_cast<int32_t>(ranks.size()),
                            .join_device = HVD_CPU};
  hvd_op* op = nullptr;
  ExpectStatus(hvd_submit(rank.session(), &request, &op), HVD_OK);
  ExpectStatus(hvd_wait(op, kPatienceMs), HVD_OK);
  const auto value = static_cast<int>(hvd_op_value(op));
  hvd_op_free(op);
  return value;
}

}  // namespace hvd::test
