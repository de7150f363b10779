// The few kernels that the tests need on the device. TensorFlow runs all other nodes on the CPU.
#include "tensorflow/c/kernels.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <memory>
#include <thread>
#include <vector>

#include "tensorflow/c/kernels_experimental.h"
#include "tests/fakes/tensorflow/device.h"

namespace hvd::fake {
namespace {

using Tensor = std::unique_ptr<TF_Tensor, decltype([](TF_Tensor* it) { TF_DeleteTensor(it); })>;
using Status = std::unique_ptr<TF_Status, decltype([](TF_Status* it) { TF_DeleteStatus(it); })>;
using Shape = std::vector<int64_t>;

std::atomic<int> kernel_milliseconds;

// Like a real kernel, `work` must hold addresses and no tensors, which TensorFlow may free at once.
void Launch(TF_OpKernelContext* context, std::function<void()> work) {
  const Status status(TF_NewStatus());
  Queue(TF_GetStream(context, status.get()),
        [work, time = std::chrono::milliseconds(kernel_milliseconds)] {
          std::this_thread::sleep_for(time);
          work();
        });
}

void Report(TF_OpKernelContext* context, const Status& status) {
  if (TF_GetCode(status.get()) != TF_OK) TF_OpKernelContext_Failure(context, status.get());
}

struct Operand {
  Operand(TF_OpKernelContext* context, int index) {
    TF_Tensor* input = nullptr;
    TF_GetInput(context, index, &input, Status(TF_NewStatus()).get());
    const Tensor owner(input);
    data = static_cast<const float*>(TF_TensorData(input));
    for (int i = 0; i < TF_NumDims(input); ++i) shape.push_back(TF_Dim(input, i));
  }

  // The element that broadcasting puts at `index` of a tensor of the shape `whole`.
  float At(int64_t index, const Shape& whole) const {
    int64_t offset = 0, stride = 1;
    for (size_t axis = whole.size(); axis-- > 0; index /= whole[axis], stride *= shape[axis]) {
      offset += index % whole[axis] % shape[axis] * stride;
    }
    return data[offset];
  }

  const float* data;
  Shape shape;
};

struct SquaredDifference {
  float operator()(float x, float y) const { return (x - y) * (x - y); }
};

template <typename Function, int kSecondInput = 1>
void Elementwise(void*, TF_OpKernelContext* context) {
  Operand x(context, 0), y(context, kSecondInput);
  Shape shape(std::max(x.shape.size(), y.shape.size()));
  for (Operand* each : {&x, &y}) {
    each->shape.insert(each->shape.begin(), shape.size() - each->shape.size(), 1);
  }
  int64_t count = 1;
  for (size_t i = 0; i < shape.size(); ++i) {
    count *= shape[i] = x.shape[i] == 1 ? y.shape[i] : x.shape[i];
  }
  const Status status(TF_NewStatus());
  const Tensor output(TF_AllocateOutput(context, 0, TF_FLOAT, shape.data(), shape.size(),
                                        count * sizeof(float), status.get()));
  if (!output) return Report(context, status);
  Launch(context, [=, to = static_cast<float*>(TF_TensorData(output.get()))] {
    for (int64_t i = 0; i < count; ++i) to[i] = Function()(x.At(i, shape), y.At(i, shape));
  });
}

// TensorFlow leaves it to Copy() and Update() to delete their tensors.
void Copy(TF_OpKernelContext* context, TF_Tensor* source, TF_Tensor* target) {
  const Tensor owners[] = {Tensor(source), Tensor(target)};
  Launch(context, [to = TF_TensorData(target), from = TF_TensorData(source),
                   bytes = TF_TensorByteSize(source)] { std::memcpy(to, from, bytes); });
}

template <typename T>
void Update(TF_OpKernelContext* context, TF_Tensor* target, TF_Tensor* change, int sign) {
  const Tensor owners[] = {Tensor(target), Tensor(change)};
  Launch(context,
         [sign, to = static_cast<T*>(TF_TensorData(target)),
          from = static_cast<T*>(TF_TensorData(change)), count = TF_TensorElementCount(target)] {
           for (int64_t i = 0; i < count; ++i) to[i] += sign * from[i];
         });
}

void Assign(void*, TF_OpKernelContext* context) {
  const Status status(TF_NewStatus());
  TF_AssignVariable(context, 0, 1, /*validate_shape=*/false, &Copy, status.get());
  Report(context, status);
}

template <typename T, int kSign>
void AssignUpdate(void*, TF_OpKernelContext* context) {
  const Status status(TF_NewStatus());
  TF_AssignUpdateVariable(context, 0, 1, kSign, false, &Copy, &Update<T>, status.get());
  Report(context, status);
}

void Register(const char* op, void (*compute)(void*, TF_OpKernelContext*), const char* attribute,
              TF_DataType type) {
  const Status status(TF_NewStatus());
  TF_KernelBuilder* builder = TF_NewKernelBuilder(op, "GPU", nullptr, compute, nullptr);
  TF_KernelBuilder_TypeConstraint(builder, attribute, type, status.get());
  TF_RegisterKernelBuilder(op, builder, status.get());
}

}  // namespace

// Slows down the kernels that are launched from now on, so that whoever does not wait for them
// finds old data.
extern "C" void fake_set_kernel_milliseconds(int milliseconds) {
  kernel_milliseconds = milliseconds;
}

extern "C" void TF_InitKernel() {
  Register("AddV2", &Elementwise<std::plus<>>, "T", TF_FLOAT);
  Register("Sub", &Elementwise<std::minus<>>, "T", TF_FLOAT);
  Register("Mul", &Elementwise<std::multiplies<>>, "T", TF_FLOAT);
  // Grappler makes these two.
  Register("Square", &Elementwise<std::multiplies<>, 0>, "T", TF_FLOAT);
  Register("SquaredDifference", &Elementwise<SquaredDifference>, "T", TF_FLOAT);
  for (const TF_DataType type : {TF_FLOAT, TF_INT64, TF_UINT32}) {
    Register("AssignVariableOp", &Assign, "dtype", type);
  }
  Register("AssignAddVariableOp", &AssignUpdate<float, 1>, "dtype", TF_FLOAT);
  Register("AssignAddVariableOp", &AssignUpdate<int64_t, 1>, "dtype", TF_INT64);
  Register("AssignSubVariableOp", &AssignUpdate<float, -1>, "dtype", TF_FLOAT);
}

}  // namespace hvd::fake
