// TensorFlow operations for the collectives. Ranks run a graph's nodes in different orders, so the
// kernels are asynchronous: each submits its collective and lets libhvd finish the node.
#include <algorithm>
#include <bit>
#include <functional>
#include <mutex>
#include <numeric>
#include <shared_mutex>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

#include "hvd/hvd.h"
#include "plugins/tensorflow/c_api.h"

namespace hvd::tf {
namespace {

// Every operation takes its tensors, then `label` and `splits`. The label's first string is the
// collective's name, which horovod/tensorflow/naming.py chooses.
constexpr int kTrailingInputs = 2;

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

// Drops what lowering adds to the names in a conditional or loop, such as "then/_12/". The numbers
// depend on the rest of the graph, which may differ between ranks.
std::string PortableName(std::string_view node) {
  std::istringstream parts{std::string(node)};
  std::string name;
  for (std::string part; std::getline(parts, part, '/');) {
    if (part == "then" || part == "else") continue;
    if (part.starts_with('_') && part.find_first_not_of("0123456789", 1) == part.npos) continue;
    name += name.empty() ? part : "/" + part;
  }
  return name;
}

// The names of the calling nodes, which inlining has put ahead of the last `traced_parts` parts of
// a node's name. They tell apart two calls of one function, which may run at the same time.
std::string Callers(std::string_view node, int64_t traced_parts) {
  if (traced_parts == 0) return "";
  for (; traced_parts > 0; --traced_parts) {
    const size_t slash = node.rfind('/');
    if (slash == node.npos) return "";
    node = node.substr(0, slash);
  }
  return PortableName(node) + "/";
}

struct Kernel {
  hvd_request request;
  std::string node_name;
  std::string callers;
  bool eager;
};

template <hvd_kind kKind>
void* CreateKernel(Construction* construction) {
  const Owned<Status> status(api().NewStatus());
  const auto attribute = [&](const char* name) {
    int64_t value = 0;  // TensorFlow has checked the node against its definition.
    api().OpKernelConstruction_GetAttrInt64(construction, name, &value, status.get());
    return value;
  };
  hvd_request request{};
  request.struct_size = sizeof request;
  request.kind = kKind;
  request.process_set = static_cast<int32_t>(attribute("process_set"));
  request.reduce_op = static_cast<int32_t>(attribute("reduce_op"));
  request.root_rank = static_cast<int32_t>(attribute("root_rank"));
  // Float attributes have only 32 bits.
  request.prescale = std::bit_cast<double>(attribute("prescale_bits"));
  request.postscale = std::bit_cast<double>(attribute("postscale_bits"));
  request.join_device = HVD_CPU;
  const StringView name = api().OpKernelConstruction_GetName(construction);
  const std::string_view node(name.data, name.size);
  return new Kernel{request, PortableName(node), Callers(node, attribute("traced_parts")),
                    attribute("eager") != 0};
}

// One execution of a node. It deletes itself when it has finished.
class Call {
 public:
  Call(const Kernel& kernel, Context* context, Done* done)
      : kernel_(kernel),
        context_(context),
        done_(done),
        count_(api().NumInputs(context) - kTrailingInputs) {}

  void Start() {
    hvd_request request = kernel_.request;
    if (request.kind != HVD_JOIN) {
      for (int i = 0; i < count_ && ok(); ++i) AddTensor(i);
    }
    if (!ok()) return Finish();
    request.tensor_count = static_cast<int32_t>(inputs_.size());
    request.inputs = inputs_.data();
    request.outputs = outputs_.empty() ? nullptr : outputs_.data();

    const auto* label = static_cast<const String*>(api().TensorData(Hold(Input(count_))));
    std::string name(api().StringGetDataPointer(label), api().StringGetSize(label));
    if (!kernel_.eager && request.kind != HVD_JOIN) {
      name = name.empty() ? kernel_.node_name : kernel_.callers + name;
    }
    request.name = name.empty() ? nullptr : name.c_str();

    const Tensor* splits = Hold(Input(count_ + 1));
    if (api().NumDims(splits) > 0) {  // A scalar stands for none.
      static constexpr int64_t kNoRows[1] = {};
      request.value_count = static_cast<int32_t>(api().TensorElementCount(splits));
      request.values =
          request.value_count ? static_cast<const int64_t*>(api().TensorData(splits)) : kNoRows;
    }
    Submit(request);
  }

 private:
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
                    .device = HVD_CPU};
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

  void Submit(hvd_request& request) {
    // An eager operation blocks its caller anyway, so the calling thread moves the bytes itself.
    const bool waits = kernel_.eager;
    if (waits) {
      request.flags = HVD_WILL_WAIT;
    } else {
      request.on_done = [](hvd_op* op, void* call) { static_cast<Call*>(call)->Complete(op); };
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
      if (waits) Complete(op);
      return;
    }
    lock.unlock();
    Finish();
  }

  void Complete(hvd_op* finished) {
    const std::shared_ptr<hvd_op> op(finished, &hvd_op_free);
    if (const hvd_status status = hvd_wait(finished, kernel_.eager ? -1 : 0)) {
      Fail(status);
    } else if (kernel_.request.kind == HVD_JOIN) {
      const int64_t last_rank = hvd_op_value(finished);
      SetNumbers(0, &last_rank, 1);
    } else if (!KeepsShape()) {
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
    const DataType type = kDataTypes.at(result.dtype);
    const size_t bytes =
        std::accumulate(result.shape, result.shape + result.ndim, type.bytes, std::multiplies());
    const Owned<Tensor> tensor(api().NewTensor(
        type.code, result.shape, result.ndim, result.data, bytes,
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
    // Programs written for Horovod look for this suffix, since a graph passes on only the text.
    if (CodeFor(status) == kUnknown) message += " [HorovodInternalError]";
    api().SetStatus(status_.get(), CodeFor(status), message.c_str());
  }

  void Finish() {
    if (!ok()) api().OpKernelContext_Failure(context_, status_.get());
    Done* const done = done_;
    delete this;  // Before `done`, so that later nodes find the outputs unshared and reuse them.
    api().RunAsyncOpKernelDoneCallback(done);
  }

  const Kernel& kernel_;
  Context* const context_;
  Done* const done_;
  const int count_;
  const Owned<Status> status_{api().NewStatus()};
  std::vector<Owned<Tensor>> held_;
  std::vector<std::vector<int64_t>> shapes_;
  std::vector<hvd_tensor> inputs_, outputs_;
};

void InferSameShapes(ShapeContext* context, Status* status) {
  const Owned<Shape> shape(api().NewShapeHandle());
  for (int i = 0; i < api().ShapeInferenceContextNumInputs(context) - kTrailingInputs; ++i) {
    api().ShapeInferenceContextGetInput(context, i, shape.get(), status);
    api().ShapeInferenceContextSetOutput(context, i, shape.get(), status);
  }
}

template <hvd_kind kKind>
void Register(const char* name) {
  const Owned<Status> status(api().NewStatus());
  OpBuilder* op = api().NewOpDefinitionBuilder(name);
  constexpr char kTypes[] =
      "T: list({uint8, int8, uint16, int16, uint32, int32, uint64, int64, half, bfloat16, float,"
      " double, bool, complex64, complex128})";
  for (const char* attribute :
       {kTypes, "process_set: int", "reduce_op: int", "root_rank: int", "prescale_bits: int",
        "postscale_bits: int", "eager: int", "traced_parts: int",
        "advice: string = 'reduce gradients outside the function with jit_compile'"}) {
    api().OpDefinitionBuilderAddAttr(op, attribute);
  }
  for (const char* input : {"tensors: T", "label: string", "splits: int64"}) {
    api().OpDefinitionBuilderAddInput(op, input);
  }
  api().OpDefinitionBuilderAddOutput(op, "outputs: T");
  if (kKind == HVD_ALLTOALL) api().OpDefinitionBuilderAddOutput(op, "received_splits: int64");
  // Otherwise Grappler could fold, merge or prune a collective on some ranks and not on others.
  api().OpDefinitionBuilderSetIsStateful(op, true);
  api().OpDefinitionBuilderSetShapeInferenceFunction(
      op, kKind == HVD_ALLREDUCE || kKind == HVD_BROADCAST
              ? &InferSameShapes
              : api().ShapeInferenceContextSetUnknownShape);
  api().RegisterOpDefinition(op, status.get());
  for (const std::string device : {"CPU", "XLA_CPU_JIT", "XLA_GPU_JIT"}) {
    KernelBuilder* builder = api().NewAsyncKernelBuilder(
        name, device.c_str(), &CreateKernel<kKind>,
        [](void* kernel, Context* context, Done* done) {
          (new Call(*static_cast<Kernel*>(kernel), context, done))->Start();
        },
        [](void* kernel) { delete static_cast<Kernel*>(kernel); });
    // The XLA kernels take only strings, so no node matches them. XLA's error then prints the
    // node's attributes, which include `advice`.
    if (device != "CPU")
      api().KernelBuilder_TypeConstraint(builder, "T", kStringType, status.get());
    api().RegisterKernelBuilder(name, builder, status.get());
  }
}

// tf.load_op_library() makes Python functions of the operations that loading registers.
__attribute__((constructor)) void RegisterAll() {
  if (!api().missing.empty()) return;
  Register<HVD_ALLREDUCE>("HorovodAllreduce");
  Register<HVD_ALLGATHER>("HorovodAllgather");
  Register<HVD_BROADCAST>("HorovodBroadcast");
  Register<HVD_ALLTOALL>("HorovodAlltoall");
  Register<HVD_REDUCESCATTER>("HorovodReducescatter");
  Register<HVD_JOIN>("HorovodJoin");
}

}  // namespace

// The first function that this TensorFlow lacks, or an empty string.
extern "C" HVD_API const char* hvd_tf_missing_function() { return api().missing.c_str(); }

// Once this returns, no kernel uses the previous session.
extern "C" HVD_API void hvd_tf_use_session(hvd_session* session) {
  const std::unique_lock lock(Current().mutex);
  Current().session = session;
}

}  // namespace hvd::tf
