#include "client/runtime/outputs.h"

#include <algorithm>
#include <cstdlib>
#include <functional>

#include "absl/strings/str_cat.h"
#include "platform/resource_limits.h"
#include "platform/status_macros.h"
#include "proto/splits.h"
#include "window/transfer.h"

namespace hvd {
namespace {

bool IsRoot(const ProcessSet& set, const Op& op) {
  return set.placement().ranks[set.member] == op.signature().root;
}

// The first dimension of one result.
int64_t OutputRows(const Item& item, const ProcessSet& set, int tensor, Op& op) {
  const Signature& signature = op.signature();
  const int members = set.placement().size();
  const auto given = [&](int sender) {
    return item.rows[sender * signature.tensors.size() + tensor];
  };
  if (signature.kind == Kind::kReducescatter) {
    return ShardRows(signature.tensors[tensor].shape[0], members, set.member).second;
  }
  if (signature.kind == Kind::kScatter) {
    return ShardRows(given(set.placement().MemberOf(signature.root)), members, set.member).second;
  }
  if (signature.kind == Kind::kGather && !IsRoot(set, op)) return 0;
  int64_t sum = 0;
  const bool is_alltoall = signature.kind == Kind::kAlltoall;
  const bool notes_splits = is_alltoall || (signature.kind == Kind::kGather && tensor == 0);
  if (notes_splits) op.received_splits.reserve(members);
  for (int sender = 0; sender < members; ++sender) {
    const int64_t rows =
        is_alltoall ? Splits(item.rows, members).Rows(sender, set.member) : given(sender);
    if (notes_splits) op.received_splits.push_back(rows);
    sum += rows;
  }
  return sum;
}

// Frees after the work so far of every stream that may read the result. While one is being captured
// into a graph there is no such point, and the memory is left alone.
void FreeOutput(const DevicePart& device, std::byte* data) {
  Gpu& gpu = *device.gpu;
  const std::vector<void*>& readers = device.result_streams;
  const auto is_usable = [&](void* stream) { return gpu.CheckNotCapturing(stream).ok(); };
  if (!std::ranges::all_of(readers, is_usable)) return;
  void* last = readers.empty() ? gpu.stream() : readers.back();
  for (void* reader : readers) {
    if (reader != last) gpu.Await(last, gpu.Record(reader));
  }
  if (readers.empty() && !device.submit_stream) {
    const absl::StatusOr<GpuEvent> all_streams = gpu.RecordAll();
    if (!all_streams.ok()) return;
    gpu.Await(last, *all_streams);
  }
  gpu.Free(data, last);
}

absl::StatusOr<std::shared_ptr<std::byte>> AllocateFor(const Op& op, int64_t bytes) {
  if (!op.device) return AllocateOnHost(bytes);
  DevicePart* device = op.device.get();
  HVD_ASSIGN_OR_RETURN(std::byte * data, device->gpu->Allocate(bytes));
  return std::shared_ptr<std::byte>(data, std::bind_front(FreeOutput, std::cref(*device)));
}

// The lowest address of a view with so many bytes, and the one after its highest.
std::pair<intptr_t, intptr_t> AddressesOf(const TensorView& view, int64_t bytes, DType dtype) {
  auto low = reinterpret_cast<intptr_t>(view.data);
  intptr_t high = low + (view.contiguous() ? bytes : SizeOf(dtype));
  for (size_t dim = 0; dim < view.strides.size(); ++dim) {
    (view.strides[dim] < 0 ? low : high) +=
        (view.extents[dim] - 1) * view.strides[dim] * SizeOf(dtype);
  }
  return {low, high};
}

// A reducescatter and an alltoall read all members' rows side by side. Their results may replace
// only rows that are read in the same step.
bool MaySpoilInput(const Item& item, const ProcessSet& set, const TensorSpec& result, int index,
                   const Op& op) {
  const Kind kind = op.signature().kind;
  const auto& [input, output] = op.operands[index];
  if ((kind != Kind::kReducescatter && kind != Kind::kAlltoall) || result.elements() == 0 ||
      index >= op.input_elements.size()) {
    return false;
  }
  const auto [input_low, input_high] =
      AddressesOf(input, op.input_elements[index] * SizeOf(result.dtype), result.dtype);
  const auto [low, high] = AddressesOf(output, result.bytes(), result.dtype);
  if (high <= input_low || input_high <= low) return false;
  if (!input.contiguous() || !output.contiguous()) return true;
  if (kind == Kind::kAlltoall) return low != input_low || !AreEven(item.rows);
  const int64_t rows = op.signature().tensors[index].shape[0];
  const int64_t own_row = ShardRows(rows, set.placement().size(), set.member).first;
  return low != input_low + own_row * (result.bytes() / result.shape[0]);
}

absl::Status ProtectInput(int index, Op& op) {
  if (!op.device) return CopyInput(index, op);
  // Strided views may interleave without sharing an element.
  const auto& [input, output] = op.operands[index];
  if (!input.contiguous() || !output.contiguous()) return absl::OkStatus();
  return Refuse(op, "on a GPU, the output can't overlap those rows of the input");
}

absl::Status ProvideOutput(const Item& item, const ProcessSet& set, int index, Op& op) {
  TensorSpec spec = op.signature().tensors[index];
  const Kind kind = op.signature().kind;
  if (!TraitsOf(kind).keeps_shape) spec.shape[0] = OutputRows(item, set, index, op);
  if (kind == Kind::kReduce && !IsRoot(set, op)) spec.shape = {0};
  if (!op.allocates_outputs) {
    if (op.output_rows[index] != spec.shape[0]) {
      return Refuse(op, absl::StrCat("the output has ", op.output_rows[index],
                                     " rows, but the result has ", spec.shape[0]));
    }
    return MaySpoilInput(item, set, spec, index, op) ? ProtectInput(index, op) : absl::OkStatus();
  }
  int64_t bytes = 0;
  if (__builtin_mul_overflow(spec.elements(), SizeOf(spec.dtype), &bytes)) bytes = INT64_MAX;
  auto data = AllocateFor(op, bytes);
  if (!data.ok()) {
    op.unallocated_bytes = std::max<int64_t>(bytes, 1);
    return ErrorAbout(op, data.status());
  }
  op.operands[index].output.data = data->get();
  op.outputs.push_back({spec.shape, *std::move(data)});
  return absl::OkStatus();
}

}  // namespace

void ProvideOutputs(const Item& item, const ProcessSet& set, Op& op) {
  if (!op.allocates_outputs && op.output_rows.empty()) return;
  if (std::exchange(op.outputs_provided, true)) return;
  for (int index = 0; index < op.operands.size() && op.status.ok(); ++index) {
    op.status = ProvideOutput(item, set, index, op);
  }
  if (op.status.ok()) return;
  for (Operand& operand : op.operands) operand.output.data = nullptr;
  op.outputs.clear();
}

bool ShouldReserveOutputs(const Op& op) {
  const Signature& signature = op.signature();
  if (!op.allocates_outputs || signature.RowsPerMember(1) > 0) return false;
  // The root will refuse to scatter a tensor that has no rows to cut.
  const auto is_scalar = [](const TensorSpec& tensor) { return tensor.shape.empty(); };
  return signature.bytes() >= kLargeResultBytes &&
         (signature.kind != Kind::kReducescatter ||
          std::ranges::none_of(signature.tensors, is_scalar));
}

void ReserveOutputs(const ProcessSet& set, Op& op) {
  ProvideOutputs(Item{}, set, op);
  op.request.signature.unallocated_bytes = op.unallocated_bytes;
}

absl::Status CopyInput(int index, Op& op) {
  const int64_t elements = op.input_elements[index];
  const int64_t element_bytes = SizeOf(op.signature().tensors[index].dtype);
  HVD_ASSIGN_OR_RETURN(auto copy, AllocateOnHost(elements * element_bytes));
  op.operands[index].input.Read(0, elements, element_bytes, copy.get());
  op.operands[index].input = {.data = copy.get()};
  op.input_copies.push_back(std::move(copy));
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<std::byte>> AllocateOnHost(int64_t bytes) {
  // Not posix_memalign(): glibc's can't reuse a freed block of the same size, so a repeated
  // collective would write to one cold block after the other.
  constexpr size_t kAlignment = 64;
  size_t room = static_cast<size_t>(bytes) + kAlignment;
  void* const block = std::malloc(room);
  if (!block) {
    return absl::ResourceExhaustedError(
        absl::StrCat("out of memory: can't allocate ", bytes, " bytes", LimitsBehind(ENOMEM)));
  }
  void* data = block;
  std::align(kAlignment, bytes, data, room);
  return std::shared_ptr<std::byte>(static_cast<std::byte*>(data),
                                    [block](std::byte*) { std::free(block); });
}

}  // namespace hvd
