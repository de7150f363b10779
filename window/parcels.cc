#include "window/parcels.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "window/reduce/kernels.h"
#include "window/transfer.h"

namespace hvd {
namespace {

constexpr int64_t kParcelAlignment = 16;  // That of the widest element.

ReduceOp OpOfElements(const Signature& signature) {
  return signature.op == ReduceOp::kAverage ? ReduceOp::kSum : signature.op;
}

void PackElements(const TensorView& input, DType dtype, int64_t count, double prescale,
                  std::byte* to) {
  input.Read(0, count, SizeOf(dtype), to);
  if (prescale == 1) return;
  Reduce(dtype, ReduceOp::kSum, std::array<const void*, 1>{to}, std::array<void*, 1>{to}, count,
         {.factor = prescale});
}

}  // namespace

bool ParcelFormat::Suits(const Signature& signature) {
  const KindTraits& traits = TraitsOf(signature.kind);
  return traits.has_tensors && !traits.has_shares && !signature.on_device &&
         signature.op != ReduceOp::kAdasum && !signature.outputs_reserved;
}

bool ParcelFormat::Folds() const {
  return signature_.Reduces() || signature_.kind == Kind::kBroadcast;
}

DType ParcelFormat::TravelsAs(DType dtype) const {
  const bool widened = sums_ == Sums::kOnTheWay && signature_.Reduces() && IsHalf(dtype);
  return widened ? DType::kFloat32 : dtype;
}

int64_t ParcelFormat::Count(int rank, std::span<const int64_t> rows, int tensor) const {
  const int64_t elements = signature_.tensors[tensor].elements();
  const bool only_root_gives =
      signature_.kind == Kind::kBroadcast || signature_.kind == Kind::kScatter;
  if (only_root_gives && rank != signature_.root) return 0;
  if (rows.empty()) return elements;
  int64_t count = 0;
  for (const int64_t part : signature_.kind == Kind::kAlltoall ? rows : rows.subspan(tensor, 1)) {
    if (part < 0 || part > kTooLarge / std::max<int64_t>(elements, 1)) return kTooLarge;
    count = std::min(count + part * elements, kTooLarge);
  }
  return count;
}

int64_t ParcelFormat::Extent(int64_t count, int tensor) const {
  return RoundUp(count * SizeOf(TravelsAs(signature_.tensors[tensor].dtype)), kParcelAlignment);
}

int64_t ParcelFormat::Bytes(int rank, std::span<const int64_t> rows) const {
  int64_t bytes = 0;
  for (int tensor = 0; tensor < signature_.tensors.size(); ++tensor) {
    bytes += Extent(Count(rank, rows, tensor), tensor);
  }
  return std::min(bytes, kTooLarge);
}

void ParcelFormat::Pack(int rank, std::span<const int64_t> rows, std::span<const Operand> operands,
                        std::byte* parcel) const {
  for (int tensor = 0; tensor < operands.size(); ++tensor) {
    const DType dtype = signature_.tensors[tensor].dtype;
    const int64_t count = Count(rank, rows, tensor);
    if (count == 0) continue;
    if (TravelsAs(dtype) == dtype) {
      PackElements(operands[tensor].input, dtype, count, signature_.prescale, parcel);
    } else {
      std::vector<std::byte> halves(count * SizeOf(dtype));
      PackElements(operands[tensor].input, dtype, count, signature_.prescale, halves.data());
      Widen(dtype, halves.data(), reinterpret_cast<float*>(parcel), count);
    }
    parcel += Extent(count, tensor);
  }
}

void ParcelFormat::Fold(const std::byte* from, std::byte* into) const {
  for (int tensor = 0; tensor < signature_.tensors.size(); ++tensor) {
    const TensorSpec& spec = signature_.tensors[tensor];
    const int64_t count = spec.elements();
    Reduce(TravelsAs(spec.dtype), OpOfElements(signature_), std::array<const void*, 2>{into, from},
           std::array<void*, 1>{into}, count);
    from += Extent(count, tensor);
    into += Extent(count, tensor);
  }
}

void ParcelFormat::Unpack(std::span<const int> ranks, int member, std::span<const int64_t> rows,
                          ParcelOf parcel_of, std::span<const Operand> operands) const {
  const bool only_root_gets = signature_.kind == Kind::kGather || signature_.kind == Kind::kReduce;
  if (only_root_gets && ranks[member] != signature_.root) return;
  if (signature_.Reduces()) {
    return UnpackSums(static_cast<int>(ranks.size()), member, parcel_of, operands);
  }
  UnpackBlocks(ranks, member, rows, parcel_of, operands);
}

void ParcelFormat::UnpackSums(int members, int member, ParcelOf parcel_of,
                              std::span<const Operand> operands) const {
  const Scale scale{signature_.postscale, signature_.op == ReduceOp::kAverage ? members : 1};
  absl::InlinedVector<const void*, 16> inputs(sums_ == Sums::kOnTheWay ? 1 : members);
  int64_t offset = 0;
  for (int tensor = 0; tensor < operands.size(); ++tensor) {
    const TensorSpec& spec = signature_.tensors[tensor];
    const TensorView& output = operands[tensor].output;
    const DType travelling = TravelsAs(spec.dtype);
    int64_t count = spec.elements(), at = offset;
    offset += Extent(count, tensor);
    if (count == 0 || !output.data) continue;
    if (signature_.kind == Kind::kReducescatter) {
      const auto [first_row, rows] = ShardRows(spec.shape[0], members, member);
      at += first_row * (count / spec.shape[0]) * SizeOf(travelling);
      count = rows * (count / spec.shape[0]);
    }
    for (int sender = 0; sender < inputs.size(); ++sender) inputs[sender] = parcel_of(sender) + at;
    const auto reduce_into = [&](void* result) {
      Reduce(travelling, OpOfElements(signature_), inputs, {&result, 1}, count, scale);
    };
    if (travelling == spec.dtype && output.contiguous()) {
      reduce_into(output.data);
      continue;
    }
    std::vector<std::byte> result(count * SizeOf(spec.dtype));
    if (travelling == spec.dtype) {
      reduce_into(result.data());
    } else {
      std::vector<float> floats(count);
      reduce_into(floats.data());
      Narrow(spec.dtype, floats.data(), result.data(), count);
    }
    if (count > 0) output.Write(0, count, SizeOf(spec.dtype), result.data());
  }
}

void ParcelFormat::UnpackBlocks(std::span<const int> ranks, int member,
                                std::span<const int64_t> rows, ParcelOf parcel_of,
                                std::span<const Operand> operands) const {
  const size_t per_member = rows.size() / ranks.size();
  absl::InlinedVector<int64_t, 4> written(operands.size());
  for (int sender = 0; sender < ranks.size(); ++sender) {
    const std::span<const int64_t> theirs = rows.subspan(sender * per_member, per_member);
    int64_t offset = 0;
    for (int tensor = 0; tensor < operands.size(); ++tensor) {
      const TensorSpec& spec = signature_.tensors[tensor];
      const Operand& operand = operands[tensor];
      int64_t count = Count(ranks[sender], theirs, tensor), at = offset;
      offset += Extent(count, tensor);
      if (signature_.kind == Kind::kAlltoall) {
        at += std::reduce(theirs.begin(), theirs.begin() + member) * spec.bytes();
        count = theirs[member] * spec.elements();
      } else if (signature_.kind == Kind::kScatter && count > 0) {
        const auto [first, share] =
            ShardRows(theirs[tensor], static_cast<int>(ranks.size()), member);
        at += first * spec.bytes();
        count = share * spec.elements();
      }
      // The root of a broadcast in place may have given memory that can't be written.
      const bool has_result = signature_.kind == Kind::kBroadcast && sender == member &&
                              operand.input == operand.output;
      if (count == 0 || has_result) continue;
      operand.output.Write(written[tensor], count, SizeOf(spec.dtype), parcel_of(sender) + at);
      written[tensor] += count;
    }
  }
}

}  // namespace hvd
