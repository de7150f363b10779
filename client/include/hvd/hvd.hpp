// A typed C++17 API over libhvd. Header-only, so it ties a program to no C++ ABI of ours.
//
//   hvd::Session session;
//   std::vector<float> gradient = ...;
//   session.Allreduce(gradient).Wait();  // Now the average over all ranks.
#ifndef HVD_HVD_HPP_
#define HVD_HVD_HPP_

#include <complex>
#include <cstdint>
#include <iterator>
#include <memory>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "hvd/hvd.h"

namespace hvd {
inline namespace v1 {

// What every failure throws. hvd_status says which ones leave the session usable.
class Error : public std::runtime_error {
 public:
  explicit Error(hvd_status status) : std::runtime_error(hvd_last_error()), status_(status) {}
  hvd_status status() const { return status_; }

 private:
  hvd_status status_;
};

inline void Check(hvd_status status) {
  if (status != HVD_OK) throw Error(status);
}

// C++17 has no 16-bit floats, so these carry their bits.
enum class Float16 : uint16_t {};
enum class BFloat16 : uint16_t {};

template <typename T>
constexpr hvd_dtype DtypeOf() {
  if constexpr (std::is_same_v<T, bool>) {
    return HVD_BOOL;
  } else if constexpr (std::is_integral_v<T> && sizeof(T) <= 8) {
    constexpr int kUnsigned[] = {0, HVD_UINT8, HVD_UINT16, 0, HVD_UINT32, 0, 0, 0, HVD_UINT64};
    return static_cast<hvd_dtype>(kUnsigned[sizeof(T)] + std::is_signed_v<T>);
  } else if constexpr (std::is_same_v<T, Float16>) {
    return HVD_FLOAT16;
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return HVD_BFLOAT16;
  } else if constexpr (std::is_same_v<T, float>) {
    return HVD_FLOAT32;
  } else if constexpr (std::is_same_v<T, double>) {
    return HVD_FLOAT64;
  } else if constexpr (std::is_same_v<T, std::complex<float>>) {
    return HVD_COMPLEX64;
  } else {
    static_assert(std::is_same_v<T, std::complex<double>>, "hvd has no dtype for this type");
    return HVD_COMPLEX128;
  }
}

// A view of the caller's row-major memory, which must outlive the operation that uses it.
template <bool kWritable>
class View {
 public:
  template <typename T, typename = std::enable_if_t<!kWritable || !std::is_const_v<T>>>
  View(T* data, std::vector<int64_t> shape, int device = HVD_CPU)
      : data_(const_cast<std::remove_const_t<T>*>(data)),
        shape_(std::move(shape)),
        dtype_(DtypeOf<std::remove_const_t<T>>()),
        device_(device) {}

  // A vector, an array or a span, as one dimension. Temporaries are refused.
  template <typename Container,
            typename T = std::remove_pointer_t<decltype(std::data(std::declval<Container&>()))>,
            typename = std::enable_if_t<!kWritable || !std::is_const_v<T>>>
  View(Container& values) : View(std::data(values), {static_cast<int64_t>(std::size(values))}) {}

  hvd_tensor raw() const {
    return {data_, shape_.data(), nullptr, static_cast<int32_t>(shape_.size()), dtype_, device_};
  }

 private:
  void* data_;
  std::vector<int64_t> shape_;
  hvd_dtype dtype_;
  int device_;
};
using Tensor = View<true>;
using Input = View<false>;

// A result that the library allocated. It stays valid after its Operation is gone.
template <typename T>
class Array {
 public:
  Array(std::shared_ptr<hvd_op> owner, const hvd_tensor& tensor)
      : data_(std::move(owner), static_cast<T*>(tensor.data)),
        shape_(tensor.shape, tensor.shape + tensor.ndim) {
    for (const int64_t length : shape_) size_ *= static_cast<size_t>(length);
  }

  const std::vector<int64_t>& shape() const { return shape_; }
  size_t size() const { return size_; }
  T* data() const { return data_.get(); }
  T* begin() const { return data(); }
  T* end() const { return data() + size_; }
  T& operator[](size_t index) const { return data()[index]; }

 private:
  std::shared_ptr<T> data_;
  std::vector<int64_t> shape_;
  size_t size_ = 1;
};

// A collective in flight. Its destructor waits, so that the memory it uses can be released safely,
// but only Wait() and the results report a failure.
class [[nodiscard]] Operation {
 public:
  Operation(hvd_op* op, void* stream)
      : op_(op,
            [stream](hvd_op* owned) {
              if (hvd_wait(owned, -1) == HVD_OK) hvd_op_order_stream(owned, stream);
              hvd_op_free(owned);
            }),
        stream_(stream) {}
  Operation(Operation&&) = default;
  Operation& operator=(Operation&&) = default;

  bool Done() const { return hvd_wait(op_.get(), 0) != HVD_PENDING; }

  void Wait() const {
    Check(hvd_wait(op_.get(), -1));
    Check(hvd_op_order_stream(op_.get(), stream_));
  }

  // Waits for the result of an allgather, alltoall or reducescatter.
  template <typename T>
  Array<T> Result(int index = 0) const {
    Wait();
    hvd_tensor tensor{};
    Check(hvd_op_output(op_.get(), index, &tensor));
    if (tensor.dtype != DtypeOf<T>()) throw std::invalid_argument("the result has another type");
    return Array<T>(op_, tensor);
  }

  // Waits for the number of rows that an alltoall received from each rank.
  std::vector<int64_t> ReceivedSplits() const {
    Wait();
    int32_t count = 0;
    const int64_t* rows = hvd_op_received_splits(op_.get(), &count);
    return std::vector<int64_t>(rows, rows + count);
  }

  // Waits for a receive, and returns the rank that has sent the tensor.
  int Sender() const { return Value(); }

 private:
  friend class Session;

  int Value() const {
    Wait();
    return static_cast<int>(hvd_op_value(op_.get()));
  }

  std::shared_ptr<hvd_op> op_;
  void* stream_;
};

enum class ProcessSet : int32_t { kGlobal = HVD_GLOBAL_PROCESS_SET };

struct Options {
  std::string name{};  // Named collectives match in any order, the others in the order of calls.
  hvd_reduce_op op = HVD_AVERAGE;
  double prescale = 1;
  double postscale = 1;
  ProcessSet process_set = ProcessSet::kGlobal;
  void* stream = nullptr;  // For CUDA tensors.
  bool will_wait = false;  // Wait() follows at once, which allows a faster way: see HVD_WILL_WAIT.
};

// This process's membership in the job that the environment describes, or rank 0 of 1.
// Destroying it ends the job for all ranks.
class Session {
 public:
  Session() {
    hvd_session* session = nullptr;
    Check(hvd_init(nullptr, &session));
    session_.reset(session);
  }

  hvd_session* raw() const { return session_.get(); }
  const hvd_topology& topology() const { return *hvd_session_topology(raw()); }
  int rank() const { return topology().rank; }
  int size() const { return topology().size; }
  int local_rank() const { return topology().local_rank; }
  int local_size() const { return topology().local_size; }

  // These work in place. A group completes as a unit.
  Operation Allreduce(const Tensor& tensor, const Options& options = {}) {
    return Submit(Request(HVD_ALLREDUCE, options), {tensor.raw()});
  }
  Operation GroupedAllreduce(const std::vector<Tensor>& tensors, const Options& options = {}) {
    return Submit(Request(HVD_ALLREDUCE, options), Group(tensors));
  }
  Operation Broadcast(const Tensor& tensor, int root_rank, const Options& options = {}) {
    return Submit(Request(HVD_BROADCAST, options, root_rank), {tensor.raw()});
  }
  // Changes only the root's tensor.
  Operation Reduce(const Tensor& tensor, int root_rank, const Options& options = {}) {
    return Submit(Request(HVD_REDUCE, options, root_rank), {tensor.raw()});
  }

  // These give an Operation::Result().
  Operation Allgather(const Input& tensor, const Options& options = {}) {
    return Submit(Request(HVD_ALLGATHER, options), {tensor.raw()});
  }
  Operation GroupedAllgather(const std::vector<Input>& tensors, const Options& options = {}) {
    return Submit(Request(HVD_ALLGATHER, options), Group(tensors));
  }
  Operation Reducescatter(const Input& tensor, const Options& options = {}) {
    return Submit(Request(HVD_REDUCESCATTER, options), {tensor.raw()});
  }
  Operation GroupedReducescatter(const std::vector<Input>& tensors, const Options& options = {}) {
    return Submit(Request(HVD_REDUCESCATTER, options), Group(tensors));
  }
  // The other ranks' results have no rows.
  Operation Gather(const Input& tensor, int root_rank, const Options& options = {}) {
    return Submit(Request(HVD_GATHER, options, root_rank), {tensor.raw()});
  }
  // Cuts the root's rows as Reducescatter() does. The others' tensors give only the shape of a row.
  Operation Scatter(const Input& tensor, int root_rank, const Options& options = {}) {
    return Submit(Request(HVD_SCATTER, options, root_rank), {tensor.raw()});
  }
  // Sends splits[i] rows to rank i, or without splits equal parts.
  Operation Alltoall(const Input& tensor, const std::vector<int64_t>& splits = {},
                     const Options& options = {}) {
    return Submit(Request(HVD_ALLTOALL, options), {tensor.raw()}, splits);
  }

  // Between two ranks. `sender` may be HVD_ANY_RANK. See hvd_message for which calls match.
  Operation Send(const Input& tensor, int receiver, int64_t tag = 0, const Options& options = {}) {
    return Post(&hvd_send, tensor.raw(), receiver, tag, options);
  }
  Operation Receive(const Tensor& tensor, int sender, int64_t tag = 0,
                    const Options& options = {}) {
    return Post(&hvd_receive, tensor.raw(), sender, tag, options);
  }

  void Barrier(const Options& options = {}) { Submit(Request(HVD_BARRIER, options)).Wait(); }
  // Contributes zeros to the others' reductions until all have joined. Returns the last rank.
  int Join() { return Submit(Request(HVD_JOIN, {})).Value(); }

  // All ranks must call these, members or not, in the same order.
  ProcessSet AddProcessSet(const std::vector<int64_t>& ranks) {
    return ProcessSet{Submit(Request(HVD_ADD_PROCESS_SET, {}), {}, ranks).Value()};
  }
  void RemoveProcessSet(ProcessSet process_set) {
    Options options;
    options.process_set = process_set;
    Submit(Request(HVD_REMOVE_PROCESS_SET, options)).Wait();
  }

 private:
  struct Free {
    void operator()(hvd_session* session) const { hvd_session_free(session); }
  };

  template <bool kWritable>
  static std::vector<hvd_tensor> Group(const std::vector<View<kWritable>>& views) {
    std::vector<hvd_tensor> group;
    for (const auto& view : views) group.push_back(view.raw());
    return group;
  }

  static hvd_request Request(hvd_kind kind, const Options& options, int root_rank = 0) {
    hvd_request request{};
    request.struct_size = sizeof request;
    request.kind = kind;
    request.process_set = static_cast<int32_t>(options.process_set);
    request.name = options.name.empty() ? nullptr : options.name.c_str();
    request.reduce_op = options.op;
    request.prescale = options.prescale;
    request.postscale = options.postscale;
    request.root_rank = root_rank;
    request.join_device = HVD_CPU;
    request.stream = options.stream;
    request.flags = options.will_wait || kind == HVD_BARRIER ? HVD_WILL_WAIT : 0;
    return request;
  }

  Operation Submit(hvd_request request, const std::vector<hvd_tensor>& tensors = {},
                   const std::vector<int64_t>& values = {}) {
    request.tensor_count = static_cast<int32_t>(tensors.size());
    request.inputs = tensors.data();
    const bool in_place = request.kind == HVD_ALLREDUCE || request.kind == HVD_BROADCAST ||
                          request.kind == HVD_REDUCE;
    request.outputs = in_place ? tensors.data() : nullptr;
    request.values = values.empty() ? nullptr : values.data();
    request.value_count = static_cast<int32_t>(values.size());
    hvd_op* op = nullptr;
    Check(hvd_submit(raw(), &request, &op));
    return Operation(op, request.stream);
  }

  Operation Post(decltype(&hvd_send) submit, const hvd_tensor& tensor, int peer, int64_t tag,
                 const Options& options) {
    hvd_message message{};
    message.struct_size = sizeof message;
    message.tensor = &tensor;
    message.process_set = static_cast<int32_t>(options.process_set);
    message.peer = peer;
    message.tag = tag;
    message.name = options.name.c_str();
    message.stream = options.stream;
    hvd_op* op = nullptr;
    Check(submit(raw(), &message, &op));
    return Operation(op, message.stream);
  }

  std::unique_ptr<hvd_session, Free> session_;
};

}  // namespace v1
}  // namespace hvd

#endif  // HVD_HVD_HPP_
