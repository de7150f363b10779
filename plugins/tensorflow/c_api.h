// The part of TensorFlow's C API that the kernels use. It is looked up in the TensorFlow that the
// process has loaded, so the build needs no TensorFlow and one binary serves every version.
#ifndef HVD_PLUGINS_TENSORFLOW_C_API_H_
#define HVD_PLUGINS_TENSORFLOW_C_API_H_

#include <dlfcn.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

namespace hvd::tf {

struct Status;
struct Tensor;
struct String;
struct OpBuilder;
struct KernelBuilder;
struct Construction;
struct Context;
struct Done;
struct ShapeContext;
struct Shape;

enum Code {
  kOk = 0,
  kUnknown = 2,
  kInvalidArgument = 3,
  kResourceExhausted = 8,
  kFailedPrecondition = 9,
  kUnimplemented = 12,
};

struct DataType {
  int code;
  size_t bytes;
};
// Indexed by hvd_dtype.
inline constexpr std::array<DataType, 15> kDataTypes = {{
    {4, 1},
    {6, 1},
    {17, 2},
    {5, 2},
    {22, 4},
    {3, 4},
    {23, 8},
    {9, 8},  // Integers.
    {19, 2},
    {14, 2},
    {1, 4},
    {2, 8},  // Floats.
    {10, 1},
    {8, 8},
    {18, 16},  // bool and complex.
}};

inline constexpr int kStringType = 7;

struct StringView {
  const char* data;
  size_t size;
};

struct AllocatorAttributes {
  size_t struct_size = sizeof(size_t) + 1;  // Up to the end of the last field.
  unsigned char on_host = 0;
};

struct Api {
  void* const library = dlopen("libtensorflow_framework.so.2", RTLD_NOW | RTLD_NOLOAD);
  // Older versions have the functions for strings here.
  void* const core = dlopen("libtensorflow_cc.so.2", RTLD_NOW | RTLD_NOLOAD);
  std::string missing;  // The first function that TensorFlow lacks, if any.

  void* Find(const char* name) {
    void* function = library == nullptr ? nullptr : dlsym(library, name);
    if (function == nullptr && core != nullptr) function = dlsym(core, name);
    if (function == nullptr && missing.empty()) missing = name;
    return function;
  }

#define HVD_TF(result, name, ...) \
  result (*const name)(__VA_ARGS__) = reinterpret_cast<result (*)(__VA_ARGS__)>(Find("TF_" #name))
  HVD_TF(const char*, Version);
  HVD_TF(Status*, NewStatus);
  HVD_TF(void, DeleteStatus, Status*);
  HVD_TF(void, SetStatus, Status*, Code, const char*);
  HVD_TF(Code, GetCode, const Status*);

  HVD_TF(Tensor*, NewTensor, int, const int64_t*, int, void*, size_t,
         void (*)(void*, size_t, void*), void*);
  HVD_TF(void, DeleteTensor, Tensor*);
  HVD_TF(int, TensorType, const Tensor*);
  HVD_TF(int, NumDims, const Tensor*);
  HVD_TF(int64_t, Dim, const Tensor*, int);
  HVD_TF(int64_t, TensorElementCount, const Tensor*);
  HVD_TF(void*, TensorData, const Tensor*);
  HVD_TF(const char*, StringGetDataPointer, const String*);
  HVD_TF(size_t, StringGetSize, const String*);

  HVD_TF(OpBuilder*, NewOpDefinitionBuilder, const char*);
  HVD_TF(void, OpDefinitionBuilderAddAttr, OpBuilder*, const char*);
  HVD_TF(void, OpDefinitionBuilderAddInput, OpBuilder*, const char*);
  HVD_TF(void, OpDefinitionBuilderAddOutput, OpBuilder*, const char*);
  HVD_TF(void, OpDefinitionBuilderSetIsStateful, OpBuilder*, bool);
  HVD_TF(void, OpDefinitionBuilderSetShapeInferenceFunction, OpBuilder*,
         void (*)(ShapeContext*, Status*));
  HVD_TF(void, RegisterOpDefinition, OpBuilder*, Status*);

  HVD_TF(Shape*, NewShapeHandle);
  HVD_TF(void, DeleteShapeHandle, Shape*);
  HVD_TF(int64_t, ShapeInferenceContextNumInputs, ShapeContext*);
  HVD_TF(void, ShapeInferenceContextGetInput, ShapeContext*, int, Shape*, Status*);
  HVD_TF(void, ShapeInferenceContextSetOutput, ShapeContext*, int, Shape*, Status*);
  HVD_TF(void, ShapeInferenceContextSetUnknownShape, ShapeContext*, Status*);

  HVD_TF(KernelBuilder*, NewAsyncKernelBuilder, const char*, const char*, void* (*)(Construction*),
         void (*)(void*, Context*, Done*), void (*)(void*));
  HVD_TF(void, KernelBuilder_TypeConstraint, KernelBuilder*, const char*, int, Status*);
  HVD_TF(void, KernelBuilder_HostMemory, KernelBuilder*, const char*);
  HVD_TF(void, RegisterKernelBuilder, const char*, KernelBuilder*, Status*);
  HVD_TF(StringView, OpKernelConstruction_GetName, Construction*);
  HVD_TF(void, OpKernelConstruction_GetAttrInt64, Construction*, const char*, int64_t*, Status*);

  HVD_TF(int, NumInputs, Context*);
  HVD_TF(void, GetInput, Context*, int, Tensor**, Status*);
  HVD_TF(void, SetOutput, Context*, int, const Tensor*, Status*);
  HVD_TF(Tensor*, AllocateOutput, Context*, int, int, const int64_t*, int, size_t, Status*);
  HVD_TF(Tensor*, AllocateTemp, Context*, int, const int64_t*, int, AllocatorAttributes*, Status*);
  HVD_TF(Tensor*, ForwardInputOrAllocateOutput, Context*, const int*, int, int, const int64_t*, int,
         int*, Status*);
  HVD_TF(void, OpKernelContext_Failure, Context*, Status*);
  HVD_TF(void, RunAsyncOpKernelDoneCallback, Done*);
#undef HVD_TF
};

inline const Api& api() {
  static const Api* const instance = new Api;
  return *instance;
}

struct Deleter {
  void operator()(Status* status) const { api().DeleteStatus(status); }
  void operator()(Tensor* tensor) const { api().DeleteTensor(tensor); }
  void operator()(Shape* shape) const { api().DeleteShapeHandle(shape); }
};
template <typename T>
using Owned = std::unique_ptr<T, Deleter>;

}  // namespace hvd::tf

#endif  // HVD_PLUGINS_TENSORFLOW_C_API_H_
