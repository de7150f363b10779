// Element types and operations. The numbers cross process boundaries and equal the C ABI's.
#ifndef HVD_PROTO_TYPES_H_
#define HVD_PROTO_TYPES_H_

#include <array>
#include <cstddef>
#include <cstdint>

namespace hvd {

inline constexpr char kVersion[] = "1.0.0";
// Raised whenever a record, a shared layout or a message between agents changes. The libraries,
// agents and supervisors of one job must all have the same.
inline constexpr uint32_t kProtocolVersion = 6;
// The version of the gRPC services. Their messages only gain fields, so older callers keep working.
inline constexpr uint32_t kRpcVersion = 1;

enum class DType : uint8_t {
  kUint8,
  kInt8,
  kUint16,
  kInt16,
  kUint32,
  kInt32,
  kUint64,
  kInt64,
  kFloat16,
  kBfloat16,
  kFloat32,
  kFloat64,
  kBool,
  kComplex64,
  kComplex128,
};
inline constexpr int kDTypeCount = 15;

enum class ReduceOp : uint8_t { kAverage, kSum, kAdasum, kMin, kMax, kProduct };
inline constexpr int kReduceOpCount = 6;

enum class Kind : uint8_t {
  kAllreduce,
  kAllgather,
  kBroadcast,
  kAlltoall,
  kReducescatter,
  kBarrier,
  kJoin,
  kAddProcessSet,
  kRemoveProcessSet,
  kFindProcessSet,
  kGather,
  kScatter,
  kReduce,
  kReduceShares,
  kGatherShares,
};
inline constexpr int kKindCount = 15;

// What distinguishes the kinds. Code asks this table, and never relies on the order of `Kind`.
struct KindTraits {
  const char* name;
  bool has_tensors = false;
  bool reduces = false;        // It takes a ReduceOp and scale factors.
  bool fuses = false;          // Several collectives of this kind may share one batch.
  bool batched = false;        // The schedule carries it in a Batch, not in a record of its own.
  bool concerns_sets = false;  // It adds, removes or looks up a process set.
  bool rooted = false;         // One member is its root.
  bool keeps_shape = false;    // A result has the shape of its input.
  bool has_shares = false;     // Its `values` say which member owns which elements.
};

inline constexpr std::array<KindTraits, kKindCount> kKindTraits = {{
    {.name = "allreduce",
     .has_tensors = true,
     .reduces = true,
     .fuses = true,
     .batched = true,
     .keeps_shape = true},
    {.name = "allgather", .has_tensors = true, .batched = true},
    {.name = "broadcast",
     .has_tensors = true,
     .fuses = true,
     .batched = true,
     .rooted = true,
     .keeps_shape = true},
    {.name = "alltoall", .has_tensors = true, .batched = true},
    {.name = "reducescatter", .has_tensors = true, .reduces = true, .fuses = true, .batched = true},
    {.name = "barrier", .batched = true},
    {.name = "join"},
    {.name = "add_process_set", .concerns_sets = true},
    {.name = "remove_process_set", .concerns_sets = true},
    {.name = "find_process_set", .concerns_sets = true},
    {.name = "gather", .has_tensors = true, .batched = true, .rooted = true},
    {.name = "scatter", .has_tensors = true, .batched = true, .rooted = true},
    {.name = "reduce",
     .has_tensors = true,
     .reduces = true,
     .fuses = true,
     .batched = true,
     .rooted = true,
     .keeps_shape = true},
    {.name = "reduce_shares",
     .has_tensors = true,
     .reduces = true,
     .fuses = true,
     .batched = true,
     .keeps_shape = true,
     .has_shares = true},
    {.name = "gather_shares",
     .has_tensors = true,
     .fuses = true,
     .batched = true,
     .keeps_shape = true,
     .has_shares = true},
}};

constexpr const KindTraits& TraitsOf(Kind kind) { return kKindTraits[static_cast<size_t>(kind)]; }

constexpr int64_t SizeOf(DType dtype) {
  constexpr std::array<int8_t, kDTypeCount> kSizes = {1, 1, 2, 2, 4, 4, 8, 8, 2, 2, 4, 8, 1, 8, 16};
  return kSizes[static_cast<size_t>(dtype)];
}

constexpr bool IsHalf(DType dtype) { return dtype == DType::kFloat16 || dtype == DType::kBfloat16; }
constexpr bool IsFloat(DType dtype) {
  return IsHalf(dtype) || dtype == DType::kFloat32 || dtype == DType::kFloat64;
}
constexpr bool IsComplex(DType dtype) {
  return dtype == DType::kComplex64 || dtype == DType::kComplex128;
}

constexpr const char* NameOf(DType dtype) {
  constexpr std::array<const char*, kDTypeCount> kNames = {
      "uint8",   "int8",     "uint16",  "int16",   "uint32", "int32",     "uint64",    "int64",
      "float16", "bfloat16", "float32", "float64", "bool",   "complex64", "complex128"};
  return kNames[static_cast<size_t>(dtype)];
}

constexpr const char* NameOf(ReduceOp op) {
  constexpr std::array<const char*, kReduceOpCount> kNames = {"Average", "Sum", "Adasum",
                                                              "Min",     "Max", "Product"};
  return kNames[static_cast<size_t>(op)];
}

constexpr const char* NameOf(Kind kind) { return TraitsOf(kind).name; }

}  // namespace hvd

#endif  // HVD_PROTO_TYPES_H_
