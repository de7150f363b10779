// The limits of a job. docs/api.md states them for users, and hvd.h for C programs.
#ifndef HVD_PROTO_LIMITS_H_
#define HVD_PROTO_LIMITS_H_

#include <cstdint>

namespace hvd {

// Every host has a rank, so this limits the hosts too.
inline constexpr int kMaxRanks = 1 << 20;
inline constexpr int kMaxNameBytes = 1024;
inline constexpr int kMaxDims = 32;
inline constexpr int kMaxGroupTensors = 8192;
inline constexpr int kMaxInFlight = 32768;
inline constexpr int kMaxProcessSets = 1024;
// For an alltoall with uneven splits, which has a row count for each pair of ranks.
inline constexpr int kMaxAlltoallRanks = 2048;
// The members times the tensors of an allgather, a gather or a scatter. The row counts of all must
// fit into one frame.
inline constexpr int kMaxAllgatherParts = 1 << 23;
// For one rank's tensor. The elements of a gathered tensor fit into 64 bits, but its bytes may not.
inline constexpr int64_t kMaxTensorElements = int64_t{1} << 40;

// A rank that can't allocate a smaller result takes part all the same, and discards the result.
// From this size on that would be slow, so the ranks allocate first, and all give up if one can't.
inline constexpr int64_t kLargeResultBytes = 64 << 20;

}  // namespace hvd

#endif  // HVD_PROTO_LIMITS_H_
