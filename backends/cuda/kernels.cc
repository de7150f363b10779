#include "backends/cuda/kernels.h"

#include <algorithm>
#include <tuple>
#include <vector>

#include "absl/strings/str_cat.h"
#include "backends/cuda/launch.h"
#include "platform/status_macros.h"

// The linker makes these from kernels.fatbin.
extern "C" const char _binary_kernels_fatbin_start[], _binary_kernels_fatbin_end[];

namespace hvd::cuda {
namespace {

Arithmetic ArithmeticOf(const Move& move) {
  const int operands = move.row_count + (move.input.view ? 1 : 0);
  if (operands == 1 && move.prescale == 1 && move.scale.IsIdentity()) return Arithmetic::kCopy;
  const bool logical = move.dtype == DType::kBool;
  switch (move.op) {
    case ReduceOp::kMin:
      return Arithmetic::kMin;
    case ReduceOp::kMax:
      return Arithmetic::kMax;
    case ReduceOp::kProduct:
      return logical ? Arithmetic::kMin : Arithmetic::kProduct;
    default:
      return logical ? Arithmetic::kMax : Arithmetic::kSum;
  }
}

auto SharedPart(const Move& move) {
  return std::tuple(move.dtype, move.op, move.input.view ? move.input_position : -1, move.prescale,
                    move.row_bytes, move.row_count, move.scale.factor, move.scale.divisor,
                    move.overwrite_rows);
}

class LaunchBuilder {
 public:
  LaunchBuilder(const Move& first, std::span<const int> weights) : first_(first) {
    launch_.arithmetic = ArithmeticOf(first);
    launch_.input_position = first.input.view ? first.input_position : -1;
    launch_.row_count = first.row_count;
    launch_.overwrite_rows = first.overwrite_rows;
    launch_.weighted = !weights.empty();
    launch_.row_bytes = first.row_bytes;
    launch_.prescale = first.prescale;
    launch_.factor = first.scale.factor;
    launch_.divisor = first.scale.divisor;
    launch_.span_count = 0;
    Append(weights);
  }

  // False if the move needs a launch of its own.
  bool Add(const Move& move) {
    constexpr int kLargestLayouts = 2 * (1 + 2 * kMaxDims);
    if (SharedPart(move) != SharedPart(first_) || launch_.span_count == Launch::kMaxSpans ||
        numbers_ + kLargestLayouts > Launch::kMaxNumbers) {
      return false;
    }
    const int64_t size = SizeOf(move.dtype);
    launch_.first_block[launch_.span_count] = blocks_;
    launch_.spans[launch_.span_count++] = {PartOf(move.input, size), PartOf(move.output, size),
                                           reinterpret_cast<char*>(move.rows),
                                           reinterpret_cast<char*>(move.result), move.count};
    blocks_ += (move.count * size + kTileBytes - 1) / kTileBytes;
    return true;
  }

  Launch& launch() { return launch_; }
  uint32_t blocks() const { return blocks_; }

 private:
  void Append(const auto& numbers) {
    for (const int64_t number : numbers) launch_.numbers[numbers_++] = number;
  }
  Part PartOf(const TensorPart& part, int64_t element_bytes) {
    if (!part.view || !part.view->data) return {};
    char* data = reinterpret_cast<char*>(part.view->data);
    if (part.view->contiguous()) return {data + part.first * element_bytes};
    const Part strided{data, numbers_, static_cast<int16_t>(part.view->extents.size())};
    Append(std::array{part.first});
    Append(part.view->extents);
    Append(part.view->strides);
    return strided;
  }

  const Move& first_;
  Launch launch_;
  uint32_t blocks_ = 0;
  int16_t numbers_ = 0;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Kernels>> Kernels::Load(const Api& api) {
  constexpr char kAction[] = "can't load hvd's kernels, which may need a newer NVIDIA driver";
  auto kernels = std::make_unique<Kernels>(api);
  const std::vector<char> aligned(_binary_kernels_fatbin_start, _binary_kernels_fatbin_end);
  HVD_RETURN_IF_ERROR(api.Check(api.cuModuleLoadData(&kernels->module_, aligned.data()), kAction));
  for (int index = 0; index < kDTypeCount; ++index) {
    const auto dtype = static_cast<DType>(index);
    const std::string name =
        absl::StrCat("hvd_move_", NameOf(dtype == DType::kBool ? DType::kUint8 : dtype));
    CUfunction& function = kernels->functions_[index];
    HVD_RETURN_IF_ERROR(
        api.Check(api.cuModuleGetFunction(&function, kernels->module_, name.c_str()), kAction));
    // Asking for an attribute loads the kernel. Loading it at its first launch could deadlock, by
    // waiting for a stream that is itself waiting for another rank.
    int ignored = 0;
    HVD_RETURN_IF_ERROR(
        api.Check(api.cuFuncGetAttribute(&ignored, CU_FUNC_ATTRIBUTE_NUM_REGS, function), kAction));
  }
  return kernels;
}

Kernels::~Kernels() {
  if (module_) api_.cuModuleUnload(module_);
}

CUresult Kernels::Run(std::span<const Move> moves, std::span<const int> weights,
                      CUstream stream) const {
  while (!moves.empty()) {
    const CUfunction function = functions_[static_cast<size_t>(moves.front().dtype)];
    LaunchBuilder builder(moves.front(), weights);
    while (!moves.empty() && builder.Add(moves.front())) moves = moves.subspan(1);
    if (builder.blocks() == 0) continue;
    void* argument = &builder.launch();
    const CUresult result = api_.cuLaunchKernel(function, builder.blocks(), 1, 1, kThreads, 1, 1, 0,
                                                stream, &argument, nullptr);
    if (result != CUDA_SUCCESS) return result;
  }
  return CUDA_SUCCESS;
}

}  // namespace hvd::cuda
