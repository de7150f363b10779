#include "plugins/tensorflow/call.h"

#include <algorithm>
#include <cstdio>
#include <functional>
#include <mutex>
#include <numeric>
#include <shared_mutex>
#include <utility>
#include <vector>

#include "plugins/tensorflow/gpu_ordinal.h"

namespace hvd::tf {
namespace {

// A global, because TensorFlow's C API has no way to hand a kernel the libhvd session.
struct CurrentSession {
  std::shared_mutex mutex;
  hvd_session* session = nullptr;
};

CurrentSession& Current() {
  static auto* const current = new CurrentSession;
  return *current;
}

Code CodeFor(hvd_status status) {
  switch (status) {
    case HVD_INVALID_ARGUMENT:
      return kInvalidArgument;
    case HVD_MISMATCH:
      return kFailedPrecondition;
    case HVD_UNSUPPORTED:
      return kUnimplemented;
    case HVD_OUT_OF_MEMORY:
      return kResourceExhausted;
    default:
      return kUnknown;
  }
}

size_t BytesOf(const hvd_tensor& tensor) {
  return std::accumulate(tensor.shape, tensor.shape + tensor.ndim,
                         kDataTypes.at(tensor.dtype).bytes, std::multiplies());
}

bool LendsCallbacks() {
  std::pair<int, int> version;
  std::sscanf(api().Version(), "%d.%d", &version.first, &version.second);  // NOLINT(cert-err34-c)
  return version < std::pair(2, 22);
}

// Before 2.22, `done` points at a std::function on the stack of the kernel's caller, and so is gone
// when the kernel returns.
std::function<void()> KeepCallback(Done* done) {
  static const bool is_lent = LendsCallbacks();
  if (is_lent) return std::move(*reinterpret_cast<std::function<void()>*>(done));
  return [done] { api().RunAsyncOpKernelDoneCallback(done); };
}

// One execution of a node. It deletes itself when it has finished.
//
// TensorFlow does not reveal a GPU's stream. So a collective on a GPU starts after the work of all
// streams, and its node finishes only when the GPU has carried it out. TensorFlow's allocator hands
// out memory that queued kernels may still use, so outputs are allocated before the submission.
class Call {
 public:
  Call(const Kernel& kernel, Context* context, Done* done)
      : kernel_(kernel),
        context_(context),
        done_(KeepCallback(done)),
        request_(kernel.request),
        count_(api().NumInputs(context) - kTrailingInputs) {}

  void Start() {
    if (kernel_.on_gpu) device_ = GpuOrdinal(context_, status_.get());
    if (request_.kind == HVD_JOIN) {
      request_.join_device = device_;
    } else {
      for (int i = 0; i < count_ && ok(); ++i) AddTensor(i);
    }
    if (!ok()) return Finish();
    request_.tensor_count = static_cast<int32_t>(inputs_.size());
    request_.inputs = inputs_.data();
    ReadLabelAndSplits();
    if (!kernel_.on_gpu || request_.kind == HVD_JOIN) return Submit<&Call::Complete>(request_);
    // The root refuses to cut a scalar into rows, so such a call needs no outputs.
    const auto is_scalar = [](const hvd_tensor& input) { return input.ndim == 0; };
    if (KeepsShape() || std::ranges::any_of(inputs_, is_scalar)) return SubmitOnGpu();
    SubmitEmptyRows<&Call::AllocateAndSubmit>();
  }

 private:
  // What follows a submission. It awaits the operation, and frees it.
  using Step = void (Call::*)(hvd_op*);

  bool ok() const { return api().GetCode(status_.get()) == kOk; }

  bool KeepsShape() const {
    return kernel_.request.kind == HVD_ALLREDUCE || kernel_.request.kind == HVD_BROADCAST;
  }

  bool EndsWithGuard() const {
    return !shapes_.empty() && shapes_.back().size() == 2 && shapes_.back()[0] == 0;
  }

  Owned<Tensor> Input(int index) {
    Tensor* tensor = nullptr;
    api().GetInput(context_, index, &tensor, status_.get());
    return Owned<Tensor>(tensor);
  }

  const Tensor* Hold(Owned<Tensor> tensor) { return held_.emplace_back(std::move(tensor)).get(); }

  void AddTensor(int index) {
    Owned<Tensor> input = Input(index);
    if (!ok()) return;
    std::vector<int64_t>& shape = shapes_.emplace_back(api().NumDims(input.get()));
    for (int i = 0; i < shape.size(); ++i) shape[i] = api().Dim(input.get(), i);
    const auto* type =
        std::ranges::find(kDataTypes, api().TensorType(input.get()), &DataType::code);
    hvd_tensor view{.data = api().TensorData(input.get()),
                    .shape = shape.data(),
                    .strides = nullptr,
                    .ndim = static_cast<int32_t>(shape.size()),
                    .dtype = static_cast<int32_t>(type - kDataTypes.begin()),
                    .device = device_};
    // Drop our reference, so that TensorFlow can reuse the input as the output. The context keeps
    // the input alive.
    input.reset();
    inputs_.push_back(view);
    if (!KeepsShape()) return;
    int forwarded = -1;
    const Tensor* output = Hold(Owned<Tensor>(api().ForwardInputOrAllocateOutput(
        context_, &index, 1, index, view.shape, view.ndim, &forwarded, status_.get())));
    if (!ok()) return;
    view.data = api().TensorData(output);
    outputs_.push_back(view);
  }

  void ReadLabelAndSplits() {
    const auto* label = static_cast<const String*>(api().TensorData(Hold(Input(count_))));
    name_.assign(api().StringGetDataPointer(label), api().StringGetSize(label));
    if (!kernel_.eager && request_.kind != HVD_JOIN) {
      name_ = name_.empty() ? kernel_.node_name : kernel_.callers + name_;
    }
    const Tensor* splits = Hold(Input(count_ + 1));
    if (api().NumDims(splits) > 0) {  // A scalar stands for none.
      static constexpr int64_t kNoRows[1] = {};
      request_.value_count = static_cast<int32_t>(api().TensorElementCount(splits));
      request_.values =
          request_.value_count ? static_cast<const int64_t*>(api().TensorData(splits)) : kNoRows;
    }
  }

  // A result that libhvd allocated on the GPU could not be freed safely, because TensorFlow drops a
  // tensor as soon as its last reader is queued. So the collective first runs in host memory, on
  // rows of no elements, and the rows of those results size TensorFlow's own outputs. That run has
  // the collective's name: a rank whose node is on the CPU meets it, and gets a mismatch.
  template <Step kThen>
  void SubmitEmptyRows() {
    std::vector<std::array<int64_t, 4>> shapes(count_);
    std::vector<hvd_tensor> empties;
    for (int i = 0; i < count_; ++i) {
      shapes[i][0] = shapes_[i][0];
      empties.push_back(
          {.shape = shapes[i].data(), .ndim = 4, .dtype = HVD_FLOAT32, .device = HVD_CPU});
    }
    hvd_request request = request_;
    request.inputs = empties.data();
    Submit<kThen>(request);
  }

  void AllocateAndSubmit(hvd_op* finished) {
    const std::shared_ptr<hvd_op> op(finished, &hvd_op_free);
    if (!Await(finished)) return Finish();
    for (int i = 0; i < count_ && ok(); ++i) AllocateOutput(finished, i);
    // A name that always has the same tensors is negotiated faster.
    if (!name_.empty()) name_ += ".on_gpu";
    if (ok()) return SubmitOnGpu();
    // The other ranks wait for this one. A request that does not match theirs fails them too.
    outputs_.clear();
    SubmitEmptyRows<&Call::FinishWithOwnError>();
  }

  void FinishWithOwnError(hvd_op* op) {
    hvd_wait(op, kernel_.eager ? -1 : 0);
    hvd_op_free(op);
    Finish();
  }

  void AllocateOutput(const hvd_op* sizing, int index) {
    hvd_tensor empty{};
    if (const hvd_status status = hvd_op_output(sizing, index, &empty)) return Fail(status);
    std::vector<int64_t>& shape = output_shapes_.emplace_back(shapes_[index]);
    shape[0] = empty.shape[0];
    hvd_tensor& view = outputs_.emplace_back(inputs_[index]);
    view.shape = shape.data();
    const Tensor* output = Hold(
        Owned<Tensor>(api().AllocateOutput(context_, index, kDataTypes.at(view.dtype).code,
                                           view.shape, view.ndim, BytesOf(view), status_.get())));
    if (ok()) view.data = api().TensorData(output);
  }

  void SubmitOnGpu() {
    request_.flags = HVD_AFTER_ALL_STREAMS | HVD_FINISH_ON_GPU;
    Submit<&Call::Complete>(request_);
  }

  template <Step kThen>
  void Submit(hvd_request request) {
    request.name = name_.empty() ? nullptr : name_.c_str();
    request.outputs = outputs_.empty() ? nullptr : outputs_.data();
    // An eager operation blocks its caller anyway, so the calling thread moves the bytes itself.
    const bool waits = kernel_.eager;
    if (waits) {
      request.flags |= HVD_WILL_WAIT;
    } else {
      request.on_done = [](hvd_op* op, void* call) { (static_cast<Call*>(call)->*kThen)(op); };
      request.context = this;
    }
    hvd_op* op = nullptr;
    std::shared_lock lock(Current().mutex);
    if (Current().session == nullptr) {
      api().SetStatus(status_.get(), kFailedPrecondition,
                      "Horovod has not been initialized; use hvd.init().");
    } else if (const hvd_status status = hvd_submit(Current().session, &request, &op)) {
      Fail(status);
    } else {
      lock.unlock();
      if (waits) (this->*kThen)(op);
      return;
    }
    lock.unlock();
    Finish();
  }

  bool Await(hvd_op* op) {
    if (const hvd_status status = hvd_wait(op, kernel_.eager ? -1 : 0)) Fail(status);
    return ok();
  }

  void Complete(hvd_op* finished) {
    const std::shared_ptr<hvd_op> op(finished, &hvd_op_free);
    if (!Await(finished)) return Finish();
    if (kernel_.request.kind == HVD_JOIN) {
      const int64_t last_rank = hvd_op_value(finished);
      SetNumbers(0, &last_rank, 1);
    } else if (outputs_.empty()) {
      for (int i = 0; i < count_ && ok(); ++i) AdoptOutput(op, i);
    }
    if (kernel_.request.kind == HVD_ALLTOALL && ok()) {
      int32_t count = 0;
      const int64_t* splits = hvd_op_received_splits(finished, &count);
      SetNumbers(count_, splits, count);
    }
    Finish();
  }

  void AdoptOutput(const std::shared_ptr<hvd_op>& op, int index) {
    hvd_tensor result{};
    if (const hvd_status status = hvd_op_output(op.get(), index, &result)) return Fail(status);
    const Owned<Tensor> tensor(api().NewTensor(
        kDataTypes.at(result.dtype).code, result.shape, result.ndim, result.data, BytesOf(result),
        [](void*, size_t, void* owner) { delete static_cast<std::shared_ptr<hvd_op>*>(owner); },
        new std::shared_ptr<hvd_op>(op)));
    api().SetOutput(context_, index, tensor.get(), status_.get());
  }

  void SetNumbers(int index, const int64_t* numbers, int64_t count) {
    const Owned<Tensor> tensor(api().AllocateOutput(context_, index, kDataTypes[HVD_INT64].code,
                                                    &count, 1, count * sizeof(int64_t),
                                                    status_.get()));
    if (ok()) std::copy_n(numbers, count, static_cast<int64_t*>(api().TensorData(tensor.get())));
  }

  void Fail(hvd_status status) {
    std::string message = hvd_last_error();
    // horovod/common/matching.py explains guards, and has the same text.
    if (status == HVD_MISMATCH && EndsWithGuard()) {
      message +=
          ". The shape of the empty last tensor is a checksum of what the rank sent. If it "
          "differs, the ranks have different variables, keys or gradients, or have them in "
          "different orders.";
    }
    if (status == HVD_MISMATCH && kernel_.on_gpu) {
      message +=
          ". A rank that sent float32[ROWS, 0, 0, 0] runs this collective on its GPU, or has no "
          "memory there for the result. If only some ranks can use a GPU, set "
          "HVD_TENSORFLOW_THROUGH_HOST=1 on all.";
    }
    // Programs written for Horovod look for this suffix, since a graph passes on only the text.
    if (CodeFor(status) == kUnknown) message += " [HorovodInternalError]";
    api().SetStatus(status_.get(), CodeFor(status), message.c_str());
  }

  void Finish() {
    if (!ok()) api().OpKernelContext_Failure(context_, status_.get());
    const std::function<void()> done = std::move(done_);
    delete this;  // Before `done`, so that later nodes find the outputs unshared and reuse them.
    done();
  }

  const Kernel& kernel_;
  Context* const context_;
  std::function<void()> done_;
  hvd_request request_;
  const int count_;
  int device_ = HVD_CPU;
  std::string name_;
  const Owned<Status> status_{api().NewStatus()};
  std::vector<Owned<Tensor>> held_;
  std::vector<std::vector<int64_t>> shapes_, output_shapes_;
  std::vector<hvd_tensor> inputs_, outputs_;
};

}  // namespace

void StartCall(const Kernel& kernel, Context* context, Done* done) {
  (new Call(kernel, context, done))->Start();
}

void UseSession(hvd_session* session) {
  const std::unique_lock lock(Current().mutex);
  Current().session = session;
}

}  // namespace hvd::tf
