// Element types and operations. The numbers cross process boundaries and equal the C ABI's.
#ifndef HVD_PROTO_TYPES_H_
#define HVD_PROTO_TYPES_H_

#include <array>
#include <cstddef>
#include <cstdint>

namespace hvd {

inline constexpr char kVersion[] = "1.0.0";
// Raised whenever a record, a shared layout or a message between agents changes.
inline constexpr uint32_t kProtocolVersion = 1;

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
};
inline constexpr int kKindCount = 10;

constexpr int64_t SizeOf(DType dtype) {
  constexpr std::array<int8_t, kDTypeCount> kSizes = {1, 1, 2, 2, 4, 4, 8, 8, 2, 2, 4, 8, 1, 8, 16};
  return kSizes[static_cast<size_t>(dtype)];
}

constexpr bool IsHalf(DType dtype) { return dtype == DType::kFloat16 || dtype == DType::kBfloat16; }
constexpr bool IsFloat(DType dtype) { return dtype >= DType::kFloat16 && dtype <= DType::kFloat64; }
constexpr bool IsComplex(DType dtype) { return dtype >= DType::kComplex64; }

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

constexpr const char* NameOf(Kind kind) {
  constexpr std::array<const char*, kKindCount> kNames = {
      "allreduce", "allgather", "broadcast",       "alltoall",           "reducescatter",
      "barrier",   "join",      "add_process_set", "remove_process_set", "find_process_set"};
  return kNames[static_cast<size_t>(kind)];
}

}  // namespace hvd

#endif  // HVD_PROTO_TYPES_H_
