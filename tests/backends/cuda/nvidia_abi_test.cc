// What hvd declares and looks up, against NVIDIA's own headers and libraries. Needs no GPU.
#include <dlfcn.h>
#include <nccl.h>
#include <nvidia_libraries.h>

#include <catch2/catch.hpp>
#include <cstddef>
#include <type_traits>

#include "backends/cuda/api.h"
#include "backends/cuda/nccl.h"

namespace hvd::cuda {
namespace {

template <typename Ours, typename Theirs>
constexpr bool Equal(Ours ours, Theirs theirs) {
  return sizeof(Ours) == sizeof(Theirs) && static_cast<int>(ours) == static_cast<int>(theirs);
}
static_assert(Equal(Nccl::Result::kSuccess, ncclSuccess));
static_assert(Equal(Nccl::Result::kInProgress, ncclInProgress));
static_assert(Equal(Nccl::Op::kSum, ncclSum) && Equal(Nccl::Op::kProduct, ncclProd));
static_assert(Equal(Nccl::Op::kMax, ncclMax) && Equal(Nccl::Op::kMin, ncclMin));
static_assert(Equal(Nccl::Type::kInt8, ncclInt8) && Equal(Nccl::Type::kUint8, ncclUint8));
static_assert(Equal(Nccl::Type::kInt32, ncclInt32) && Equal(Nccl::Type::kUint32, ncclUint32));
static_assert(Equal(Nccl::Type::kInt64, ncclInt64) && Equal(Nccl::Type::kUint64, ncclUint64));
static_assert(Equal(Nccl::Type::kFloat16, ncclFloat16) &&
              Equal(Nccl::Type::kBfloat16, ncclBfloat16));
static_assert(Equal(Nccl::Type::kFloat32, ncclFloat32) && Equal(Nccl::Type::kFloat64, ncclFloat64));
static_assert(Nccl::kOldestVersion == NCCL_VERSION(2, 14, 0));

static_assert(sizeof(Nccl::UniqueId) == sizeof(ncclUniqueId));
static_assert(alignof(Nccl::UniqueId) == alignof(ncclUniqueId));
#define HVD_SAME_FIELD(name)                                                   \
  static_assert(offsetof(Nccl::Config, name) == offsetof(ncclConfig_t, name)); \
  static_assert(std::is_same_v<decltype(Nccl::Config::name), decltype(ncclConfig_t::name)>)
HVD_SAME_FIELD(size);
HVD_SAME_FIELD(magic);
HVD_SAME_FIELD(version);
HVD_SAME_FIELD(blocking);

// The type that stands for one of NCCL's in our declarations.
// clang-format off
template <typename T> struct Ours { using Type = T; };
template <typename T> using OursFor = typename Ours<T>::Type;
template <typename T> struct Ours<T*> { using Type = OursFor<T>*; };
template <typename R, typename... A> struct Ours<R(A...)> { using Type = OursFor<R>(OursFor<A>...); };
template <> struct Ours<ncclResult_t> { using Type = Nccl::Result; };
template <> struct Ours<ncclRedOp_t> { using Type = Nccl::Op; };
template <> struct Ours<ncclDataType_t> { using Type = Nccl::Type; };
template <> struct Ours<ncclComm_t> { using Type = Nccl::Comm; };
template <> struct Ours<ncclUniqueId> { using Type = Nccl::UniqueId; };
template <> struct Ours<ncclConfig_t> { using Type = Nccl::Config; };
template <> struct Ours<cudaStream_t> { using Type = void*; };

#define HVD_NCCL_FUNCTIONS(X)                                                        \
  X(GetUniqueId) X(CommInitRankConfig) X(CommFinalize) X(CommDestroy) X(CommAbort)   \
  X(CommGetAsyncError) X(GetErrorString) X(GetLastError) X(GroupStart) X(GroupEnd)   \
  X(AllReduce) X(ReduceScatter) X(Reduce) X(Broadcast) X(AllGather) X(Send) X(Recv)
// clang-format on

#define HVD_SAME_SIGNATURE(name) \
  static_assert(std::is_same_v<decltype(Nccl::name), OursFor<decltype(&nccl##name)>>);
HVD_NCCL_FUNCTIONS(HVD_SAME_SIGNATURE)
// The list above leaves no function out.
#define HVD_SIZE(name) sizeof(Nccl::name) +
static_assert(HVD_NCCL_FUNCTIONS(HVD_SIZE) offsetof(Nccl, GetUniqueId) == sizeof(Nccl));

#if CUDA_VERSION >= 12050
static_assert(std::is_same_v<decltype(Api::cuCtxRecordEvent), decltype(&cuCtxRecordEvent)>);
#endif

TEST_CASE("Our configuration has NCCL's magic number") {
  const ncclConfig_t theirs = NCCL_CONFIG_INITIALIZER;
  CHECK(Nccl::Config().magic == theirs.magic);
}

TEST_CASE("NVIDIA's NCCL loads, and each function is the one of its name") {
  if (!*kNcclLibrary) {
    WARN("this machine has no libnccl.so.2");
    return;
  }
  const absl::StatusOr<Nccl> nccl = Nccl::Load(kNcclLibrary);
  REQUIRE(nccl.status() == absl::OkStatus());
  CHECK(nccl->version == NCCL_VERSION_CODE);
  void* library = dlopen(kNcclLibrary, RTLD_NOW);
#define HVD_SAME_ADDRESS(name) \
  CHECK(reinterpret_cast<void*>(nccl->name) == dlsym(library, "nccl" #name));
  HVD_NCCL_FUNCTIONS(HVD_SAME_ADDRESS)
  CHECK_THAT(nccl->GetErrorString(Nccl::Result::kInProgress), Catch::Contains("in progress"));
}

TEST_CASE("NVIDIA's stub of the driver has all that hvd looks up") {
  if (!*kDriverStub) {
    WARN("this machine has no stub of libcuda");
    return;
  }
  // Api::Load() then finds it under the name libcuda.so.1, and fails only when it calls cuInit.
  void* stub = dlopen(kDriverStub, RTLD_NOW);
  REQUIRE(stub);
  CHECK_THAT(std::string(Api::Load().status().message()),
             Catch::EndsWith("(" + std::to_string(CUDA_ERROR_STUB_LIBRARY) + ")"));
  // Quoting in two steps gives the versioned name that cuda.h defines.
#define HVD_TEXT(name) #name
#define HVD_IN_STUB(name) CHECK(dlsym(stub, HVD_TEXT(name)) != nullptr);
  HVD_CUDA_FUNCTIONS(HVD_IN_STUB)
  CHECK(Api::HasContextEvents() == (CUDA_VERSION >= 12050));
}

}  // namespace
}  // namespace hvd::cuda
