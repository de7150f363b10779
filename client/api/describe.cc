#include "client/api/describe.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "platform/status_macros.h"

namespace hvd {
namespace {

static_assert(HVD_MAX_NAME_BYTES == kMaxNameBytes && HVD_MAX_DIMS == kMaxDims &&
              HVD_MAX_GROUP_TENSORS == kMaxGroupTensors && HVD_MAX_IN_FLIGHT == kMaxInFlight &&
              HVD_MAX_PROCESS_SETS == kMaxProcessSets &&
              HVD_MAX_ALLTOALL_RANKS == kMaxAlltoallRanks && HVD_MAX_RANKS == kMaxRanks &&
              HVD_MAX_ALLGATHER_PARTS == kMaxAllgatherParts &&
              HVD_MAX_TENSOR_ELEMENTS == kMaxTensorElements);

absl::Status DescribeTensor(const hvd_tensor& tensor, const Op& op, TensorSpec& spec,
                            TensorView& view) {
  if (tensor.dtype < 0 || tensor.dtype >= kDTypeCount) {
    return Refuse(op, absl::StrCat("there is no dtype ", tensor.dtype));
  }
  if (tensor.ndim < 0 || tensor.ndim > kMaxDims || (tensor.ndim > 0 && !tensor.shape)) {
    return Refuse(
        op, absl::StrCat("a tensor has ", tensor.ndim, " dimensions; the limit is ", kMaxDims));
  }
  if (tensor.device != op.device_ordinal) {
    return Refuse(op, "its tensors must all be on the CPU, or all on one GPU");
  }
  spec.dtype = static_cast<DType>(tensor.dtype);
  spec.shape.assign(tensor.shape, tensor.shape + tensor.ndim);
  if (!spec.IsValid()) {
    return Refuse(op, absl::StrCat("the shape [", absl::StrJoin(spec.shape, ", "),
                                   "] is negative or exceeds the limit of 2^40 elements"));
  }
  if (!tensor.data && spec.elements() > 0) return Refuse(op, "a tensor has no data");
  view = TensorView::Of(tensor.data, spec.shape, tensor.strides);
  return absl::OkStatus();
}

absl::Status DescribeOutput(const hvd_tensor& tensor, TensorSpec input, Op& op, TensorView& view) {
  TensorSpec output;
  HVD_RETURN_IF_ERROR(DescribeTensor(tensor, op, output, view));
  if (!TraitsOf(op.signature().kind).keeps_shape) {
    op.output_rows.push_back(output.shape.empty() ? -1 : output.shape[0]);
    if (!input.shape.empty() && !output.shape.empty()) input.shape[0] = output.shape[0];
  }
  if (output != input) return Refuse(op, "an output's dtype or shape does not fit its input's");
  if (view.IsExpanded()) {
    return Refuse(op, "can't write to an expanded tensor, whose elements share memory");
  }
  return absl::OkStatus();
}

absl::Status CheckReduction(const Op& op, DType dtype) {
  const Signature& signature = op.signature();
  const bool scaled = signature.prescale != 1 || signature.postscale != 1;
  if (dtype == DType::kBool && scaled) return Refuse(op, "bool tensors can't be scaled");
  if (!signature.CanReduce(dtype)) {
    return Refuse(op, absl::StrCat(NameOf(signature.op), " is not defined for ", NameOf(dtype)));
  }
  return absl::OkStatus();
}

absl::Status DescribeSplits(const hvd_request& request, int64_t rows, Op& op) {
  if (!request.values) {
    op.rows_to_share = rows;
    return absl::OkStatus();
  }
  op.rows.assign(request.values, request.values + request.value_count);
  for (const int64_t split : op.rows) {
    if (split < 0 || split > rows) {
      return Refuse(op, absl::StrCat("the splits [", absl::StrJoin(op.rows, ", "),
                                     "] are negative or add up to more than the first dimension, ",
                                     request.inputs[0].shape[0]));
    }
    rows -= split;
  }
  return absl::OkStatus();
}

// A signature holds 32-bit counts, so a longer run becomes several.
absl::Status DescribeShares(const hvd_request& request, Op& op) {
  if (request.value_count % 2 != 0 || (request.value_count > 0 && !request.values)) {
    return Refuse(op, "the shares must be pairs of a member and a count");
  }
  std::vector<int>& values = op.request.signature.values;
  for (int index = 0; index < request.value_count; index += 2) {
    const int64_t member = request.values[index], count = request.values[index + 1];
    if (member < 0 || member >= kMaxRanks || count < 0) {
      return Refuse(op, absl::StrCat("member ", member, " can't own ", count, " elements"));
    }
    for (int64_t left = count; left > 0; left -= INT32_MAX) {
      if (values.size() == size_t{2} * HVD_MAX_SHARES) {
        return Refuse(op, absl::StrCat("it has more than ", HVD_MAX_SHARES, " shares"));
      }
      values.push_back(static_cast<int>(member));
      values.push_back(static_cast<int>(std::min<int64_t>(left, INT32_MAX)));
    }
  }
  return absl::OkStatus();
}

absl::Status DescribeTensors(const hvd_request& request, Op& op) {
  Signature& signature = op.request.signature;
  const int most = signature.kind == Kind::kAlltoall ? 1 : kMaxGroupTensors;
  if (request.tensor_count < 1 || request.tensor_count > most || !request.inputs) {
    return Refuse(op, absl::StrCat("it has ", request.tensor_count,
                                   " tensors; the limit is from 1 to ", most));
  }
  op.device_ordinal = request.inputs[0].device;
  signature.on_device = op.device_ordinal != HVD_CPU;
  op.allocates_outputs = !request.outputs;
  signature.tensors.resize(request.tensor_count);
  op.operands.resize(request.tensor_count);
  for (int i = 0; i < request.tensor_count; ++i) {
    TensorSpec& spec = signature.tensors[i];
    HVD_RETURN_IF_ERROR(DescribeTensor(request.inputs[i], op, spec, op.operands[i].input));
    op.input_elements.push_back(spec.elements());
    if (signature.Reduces()) HVD_RETURN_IF_ERROR(CheckReduction(op, spec.dtype));
    if (request.outputs) {
      HVD_RETURN_IF_ERROR(DescribeOutput(request.outputs[i], spec, op, op.operands[i].output));
    }
    if (signature.RowsPerMember(1) == 0) continue;
    // The root refuses to gather a tensor of no dimensions, so that all ranks get the error.
    const int64_t rows = spec.shape.empty() ? 0 : std::exchange(spec.shape[0], 1);
    if (signature.kind != Kind::kAlltoall) {
      op.rows.push_back(rows);
    } else if (spec.shape.empty()) {
      return Refuse(op, "a tensor with no dimensions can't be split");
    } else {
      HVD_RETURN_IF_ERROR(DescribeSplits(request, rows, op));
    }
  }
  return absl::OkStatus();
}

absl::Status DescribeReduction(const hvd_request& request, int job_size, Op& op) {
  if (request.reduce_op < 0 || request.reduce_op >= kReduceOpCount) {
    return Refuse(op, absl::StrCat("there is no reduction ", request.reduce_op));
  }
  if (!std::isfinite(request.prescale) || !std::isfinite(request.postscale)) {
    return Refuse(op, "the scale factors must be finite");
  }
  Signature& signature = op.request.signature;
  signature.op = static_cast<ReduceOp>(request.reduce_op);
  signature.prescale = request.prescale;
  signature.postscale = request.postscale;
  if (signature.op != ReduceOp::kAdasum || signature.kind != Kind::kAllreduce) {
    return absl::OkStatus();
  }
  if (request.process_set != kGlobalSet) {
    return absl::UnimplementedError("Adasum works only on the global process set");
  }
  const bool on_cpu = request.inputs && request.inputs[0].device == HVD_CPU;
  if (job_size > kMaxAlltoallRanks || (on_cpu && !std::has_single_bit<unsigned>(job_size))) {
    return absl::UnimplementedError(
        absl::StrCat("Adasum needs a number of ranks that is a power of two, at most ",
                     kMaxAlltoallRanks, ", but there are ", job_size));
  }
  return absl::OkStatus();
}

absl::Status DescribeSetChange(const hvd_request& request, int job_size, Op& op) {
  op.request.set = kGlobalSet;
  op.request.name = op.signature().kind == Kind::kFindProcessSet ? kSetSearchName : kSetChangeName;
  op.request.signature.needs_every_rank = true;
  std::vector<int>& values = op.request.signature.values;
  if (op.signature().kind == Kind::kRemoveProcessSet) {
    values = {request.process_set};
    return absl::OkStatus();
  }
  if (!request.values || request.value_count == 0) return Refuse(op, "a set needs a rank");
  for (const int64_t rank : std::span(request.values, request.value_count)) {
    if (rank < 0 || rank >= job_size) {
      return Refuse(op, absl::StrCat("there is no rank ", rank, " in a job of size ", job_size));
    }
    values.push_back(static_cast<int>(rank));
  }
  std::ranges::sort(values);
  if (const auto twice = std::ranges::adjacent_find(values); twice != values.end()) {
    return Refuse(op, absl::StrCat("rank ", *twice, " is listed twice"));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status Describe(const hvd_request& request, int job_size, Op& op) {
  if (request.kind < 0 || request.kind >= kKindCount || request.value_count < 0) {
    return absl::InvalidArgumentError(absl::StrCat("there is no collective of kind ", request.kind,
                                                   " with ", request.value_count, " values"));
  }
  Signature& signature = op.request.signature;
  signature.kind = static_cast<Kind>(request.kind);
  op.request.set = request.process_set;
  if (TraitsOf(signature.kind).concerns_sets) return DescribeSetChange(request, job_size, op);
  if (signature.kind == Kind::kJoin) {
    op.request.name = kJoinName;
    op.device_ordinal = request.join_device;
    return op.request.set == kGlobalSet ? absl::OkStatus()
                                        : Refuse(op, "join works only on the global process set");
  }

  const char* name = request.name || signature.kind != Kind::kBarrier ? request.name : "noname";
  if (name) {
    if (const size_t length = std::strlen(name); length > kMaxNameBytes) {
      return Refuse(op, absl::StrCat("the name \"", absl::string_view(name, 40), "...\" has ",
                                     length, " bytes; the limit is ", kMaxNameBytes));
    }
    op.request.name = absl::StrCat(NameOf(signature.kind), ".", name);
    op.request.recurs = true;
  }
  if (signature.kind == Kind::kBarrier) return absl::OkStatus();
  if (signature.Reduces()) HVD_RETURN_IF_ERROR(DescribeReduction(request, job_size, op));
  if (TraitsOf(signature.kind).rooted) signature.root = request.root_rank;
  if (TraitsOf(signature.kind).has_shares) HVD_RETURN_IF_ERROR(DescribeShares(request, op));
  return DescribeTensors(request, op);
}

}  // namespace hvd
