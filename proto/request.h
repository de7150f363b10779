// What ranks ask for, and must agree on.
#ifndef HVD_PROTO_REQUEST_H_
#define HVD_PROTO_REQUEST_H_

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "proto/limits.h"
#include "proto/types.h"

namespace hvd {

inline constexpr int kGlobalSet = 0;

constexpr int64_t DivideUp(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}
constexpr int64_t RoundUp(int64_t value, int64_t unit) { return DivideUp(value, unit) * unit; }

// A GPU moves 16 bytes at a time, but only from such boundaries. So on GPUs, each tensor takes up a
// multiple of that in a window.
inline constexpr int64_t kDeviceAlignment = 16;
constexpr int64_t PaddedCount(int64_t count, DType dtype, bool on_device) {
  return on_device ? RoundUp(count, kDeviceAlignment / SizeOf(dtype)) : count;
}

using Dims = absl::InlinedVector<int64_t, 4>;

struct TensorSpec {
  DType dtype = DType::kUint8;
  Dims shape;  // shape[0] is 1 where the ranks' rows may differ: see RowsPerMember().

  int64_t elements() const;
  int64_t bytes() const { return elements() * SizeOf(dtype); }

  bool operator==(const TensorSpec&) const = default;
  bool IsValid() const;
  static void Fields(auto& self, auto& visit) { visit(self.dtype, self.shape); }
};

struct Signature {
  Kind kind = Kind::kBarrier;
  ReduceOp op = ReduceOp::kSum;
  bool on_device = false;
  bool needs_every_rank = false;  // A joined rank is waited for, not counted as zeros.
  double prescale = 1;
  double postscale = 1;
  int root = 0;  // A global rank.
  absl::InlinedVector<TensorSpec, 1> tensors;
  // The ranks of a set to add, or the id of one to remove. For shares, pairs of a member and a
  // count, which deal out the elements of the tensors laid end to end.
  std::vector<int> values;
  // For results of kLargeResultBytes or more. `outputs_reserved` marks the answer to a batch that
  // is `sizes_only`. If any rank has `unallocated_bytes`, the root refuses the collective.
  bool outputs_reserved = false;
  int64_t unallocated_bytes = 0;

  int64_t bytes() const;
  bool Reduces() const { return TraitsOf(kind).reduces; }
  bool CanReduce(DType dtype) const;
  // How many row counts each member gives: one for each tensor of an allgather, a gather or a
  // scatter, one for each member of an alltoall (its splits), and none otherwise.
  size_t RowsPerMember(size_t members) const;
  // Whether `count` row counts can be those of `senders` members, in a form of proto/splits.h.
  bool HasRowsOf(size_t count, size_t senders, size_t members) const;
  // Such as "allreduce (Sum) of float32[2, 3]".
  std::string Describe() const;

  bool operator==(const Signature& other) const;
  bool IsValid() const;
  static void Fields(auto& self, auto& visit) {
    visit(self.kind, self.op, self.on_device, self.needs_every_rank, self.prescale, self.postscale,
          self.root, self.tensors, self.values, self.outputs_reserved, self.unallocated_bytes);
  }
};

struct Request {
  int set = kGlobalSet;
  std::string name;     // "<kind>.<the user's name>", or "noname.<count>".
  bool recurs = false;  // Whether the name may come again, and so is worth remembering.
  Signature signature;

  // Whether the name stands for the same tensors each time. A name that ends in ".~<number>" does
  // not: adapters use those in rotation, for whatever tensors come.
  bool NamesItsTensors() const {
    const size_t digits = name.find_last_not_of("0123456789") + 1;
    return recurs && !std::string_view(name).substr(0, digits).ends_with(".~");
  }
  bool IsValid() const { return name.size() <= kMaxNameBytes + 64; }
  static void Fields(auto& self, auto& visit) {
    visit(self.set, self.name, self.recurs, self.signature);
  }
};
using RequestPtr = std::shared_ptr<const Request>;

// Every rank ends a generation with a barrier of this name, once it has done all that was
// scheduled.
inline constexpr char kFarewellName[] = "shutdown";

}  // namespace hvd

#endif  // HVD_PROTO_REQUEST_H_
