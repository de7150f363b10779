// Lets the Python table of cases call hvd.hpp with each element type.
#include <complex>
#include <cstdint>
#include <hvd/hvd.hpp>
#include <tuple>
#include <vector>

namespace {

using Numbers = std::vector<int64_t>;
using Receive = void (*)(const void* data, const int64_t* shape, int dimensions);
// In the order of hvd_dtype.
using Types = std::tuple<uint8_t, int8_t, uint16_t, int16_t, uint32_t, int32_t, uint64_t, int64_t,
                         hvd::Float16, hvd::BFloat16, float, double, bool, std::complex<float>,
                         std::complex<double>>;

hvd::Session& Session() {
  static hvd::Session session;
  return session;
}

struct Arguments {
  int kind;
  std::vector<std::pair<void*, Numbers>> tensors;
  hvd::Options options;
  int root_rank;
  Numbers splits;
  Receive receive;
};

template <typename T>
void Run(const Arguments& given) {
  std::vector<hvd::Tensor> group;
  std::vector<hvd::Input> inputs;
  for (const auto& [data, shape] : given.tensors) {
    group.emplace_back(static_cast<T*>(data), shape);
    inputs.emplace_back(static_cast<const T*>(data), shape);
  }
  hvd::Session& session = Session();
  if (given.kind == HVD_ALLREDUCE) return session.GroupedAllreduce(group, given.options).Wait();
  if (given.kind == HVD_BROADCAST) {
    return session.Broadcast(group[0], given.root_rank, given.options).Wait();
  }
  if (given.kind == HVD_REDUCE) {
    return session.Reduce(group[0], given.root_rank, given.options).Wait();
  }
  const hvd::Operation operation =
      given.kind == HVD_ALLGATHER  ? session.GroupedAllgather(inputs, given.options)
      : given.kind == HVD_GATHER   ? session.Gather(inputs[0], given.root_rank, given.options)
      : given.kind == HVD_SCATTER  ? session.Scatter(inputs[0], given.root_rank, given.options)
      : given.kind == HVD_ALLTOALL ? session.Alltoall(inputs[0], given.splits, given.options)
                                   : session.GroupedReducescatter(inputs, given.options);
  for (size_t index = 0; index < inputs.size(); ++index) {
    const hvd::Array<T> result = operation.Result<T>(index);
    given.receive(result.data(), result.shape().data(), result.shape().size());
  }
  if (given.kind == HVD_ALLTOALL) {
    const Numbers wide = operation.ReceivedSplits();
    const int64_t count = wide.size();
    given.receive(std::vector<int32_t>(wide.begin(), wide.end()).data(), &count, 1);
  }
}

}  // namespace

extern "C" {

int Rank() { return Session().rank(); }
int Size() { return Session().size(); }
const char* Message() { return hvd_last_error(); }

int AddProcessSet(const int64_t* ranks, int count) {
  return static_cast<int>(Session().AddProcessSet(Numbers(ranks, ranks + count)));
}
void RemoveProcessSet(int id) { Session().RemoveProcessSet(hvd::ProcessSet{id}); }

int Call(int kind, int dtype, const int64_t* described, int tensor_count, const char* name, int op,
         double prescale, double postscale, int root_rank, const int64_t* splits, int split_count,
         int process_set, Receive receive) {
  Arguments given{
      kind,
      {},
      {name, static_cast<hvd_reduce_op>(op), prescale, postscale, hvd::ProcessSet{process_set}},
      root_rank,
      Numbers(splits, splits + split_count),
      receive};
  for (; tensor_count > 0; --tensor_count, described += 2 + described[1]) {
    given.tensors.emplace_back(reinterpret_cast<void*>(described[0]),
                               Numbers(described + 2, described + 2 + described[1]));
  }
  try {
    int index = 0;
    const auto run = [&](auto zero) {
      return index++ == dtype ? Run<decltype(zero)>(given) : void();
    };
    std::apply([&](auto... zeros) { (run(zeros), ...); }, Types());
  } catch (const hvd::Error& error) {
    return error.status();
  }
  return HVD_OK;
}
}
