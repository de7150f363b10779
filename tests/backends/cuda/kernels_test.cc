// The kernels' own source and the code that launches them, run on the processor, thread by thread.
#include "backends/cuda/kernels.h"

#include <catch2/catch.hpp>
#include <deque>
#include <random>

#include "tests/backends/numbers.h"
#include "tests/fakes/nvidia/kernels.h"
#include "window/host_mover.h"

namespace hvd::cuda {
namespace {

Api ProcessorApi() {
  Api api;
  api.cuModuleLoadData = [](CUmodule*, const void*) { return CUDA_SUCCESS; };
  api.cuFuncGetAttribute = [](int*, CUfunction_attribute, CUfunction) { return CUDA_SUCCESS; };
  api.cuModuleGetFunction = [](CUfunction* function, CUmodule, const char* name) {
    *function = fake::FindKernel(name);
    return CUDA_SUCCESS;
  };
  api.cuLaunchKernel = [](CUfunction function, unsigned blocks, unsigned, unsigned,
                          unsigned threads, unsigned, unsigned, unsigned, CUstream,
                          void** arguments, void**) {
    fake::RunKernel(function, blocks, threads, *static_cast<const Launch*>(arguments[0]));
    return CUDA_SUCCESS;
  };
  return api;
}

// Random moves over one block of memory, with untouched bytes around all that they use.
struct Scene {
  Scene(DType dtype, int seed) : dtype(dtype), random(seed), memory(4 << 20) {
    const bool many = seed % 12 == 0;
    Move move{.dtype = dtype, .op = ReduceOp::kSum, .row_count = Below(4)};
    if (Below(2) == 0) move.op = ReduceOp::kProduct;
    if (Below(2) == 0 && !IsComplex(dtype)) move.op = Below(2) ? ReduceOp::kMin : ReduceOp::kMax;
    const bool has_input = move.row_count == 0 || Below(3) > 0;
    move.input_position = Below(move.row_count + 1);
    if (dtype != DType::kBool && Below(2) == 0) move.scale = {Below(2) ? 1 : -0.3, 1 + Below(3)};
    if (dtype != DType::kBool && has_input && Below(3) == 0) move.prescale = 1.7;
    move.overwrite_rows = (has_input || move.row_count > 1) && Below(2) == 0;
    const int64_t longest = many ? 6 : 2 * kTileBytes / SizeOf(dtype) + 60;
    move.row_bytes = (longest + Below(2)) * SizeOf(dtype);
    for (int left = many ? 250 : 1; left > 0; --left) {
      move.count = 1 + Below(static_cast<int>(longest));
      move.rows = Take(move.row_count * (longest + 1));
      move.input = has_input ? Tensor(move.count) : TensorPart{};
      move.output = Below(4) > 0 ? Tensor(move.count) : TensorPart{};
      move.result = !move.output.view || (has_input && Below(2) == 0) ? Take(move.count) : nullptr;
      moves.push_back(move);
    }
  }

  int Below(int bound) { return static_cast<int>(random() % bound); }
  // Reserves and fills `count` elements, usually at an address that allows wide packs.
  std::byte* Take(int64_t count) {
    const DType part = dtype == DType::kComplex64    ? DType::kFloat32
                       : dtype == DType::kComplex128 ? DType::kFloat64
                                                     : dtype;
    const int64_t begin = (used + 79) / 16 * 16 + (Below(8) == 0 ? SizeOf(dtype) : 0);
    used = begin + count * SizeOf(dtype);
    for (int64_t at = begin / SizeOf(part); at < used / SizeOf(part); ++at) {
      const double value =
          dtype == DType::kBool ? Below(2) : 1 + Below(200) / (IsFloat(part) ? 7.0 : 1);
      Put(part, memory, at, dtype != DType::kBool && Below(2) ? -value : value);
    }
    return &memory[begin];
  }
  TensorPart Tensor(int64_t count) {
    const int64_t first = 8 * Below(2), rows = (first + count) / 6 + 1;
    const std::array<int64_t, 3> shape = {rows, 2, 3}, transposed = {1, rows, 2 * rows};
    const int kind = Below(8);
    if (kind == 0) return {&views.emplace_back()};
    return {&views.emplace_back(
                TensorView::Of(Take(6 * rows), shape, kind < 3 ? transposed.data() : nullptr)),
            first};
  }

  DType dtype;
  std::mt19937 random;
  Bytes memory;
  int64_t used = 0;
  std::deque<TensorView> views;
  std::vector<Move> moves;
};

TEST_CASE("the kernels give the processor's bits, and touch nothing else") {
  const Api api = ProcessorApi();
  const auto kernels = Kernels::Load(api).value();
  for (int seed = 0; seed < 24 * kDTypeCount; ++seed) {
    Scene scene(static_cast<DType>(seed / 24), seed);
    const Bytes before(scene.memory.begin(), scene.memory.begin() + scene.used + 64);
    const auto take_result = [&] {
      const Bytes after(scene.memory.begin(), scene.memory.begin() + std::ssize(before));
      std::ranges::copy(before, scene.memory.begin());
      return after;
    };
    for (const Move& move : scene.moves) HostMover().Add(move);
    const Bytes expected = take_result();
    INFO("seed " << seed << ", " << NameOf(scene.dtype));
    REQUIRE(kernels->Run(scene.moves, {}, nullptr) == CUDA_SUCCESS);
    const bool same = take_result() == expected;
    CHECK(same);
  }
}

TEST_CASE("weights make a mean of means") {
  const Api api = ProcessorApi();
  Bytes rows = Encode(DType::kFloat16, {60000, 0x1p-24, 2, 60000, 0x1p-24, 6}), mean(6);
  const Move move{.dtype = DType::kFloat16,
                  .count = 3,
                  .rows = rows.data(),
                  .row_bytes = 6,
                  .row_count = 2,
                  .scale = {.divisor = 4},
                  .result = mean.data()};
  REQUIRE(Kernels::Load(api).value()->Run({&move, 1}, std::array{3, 1}, nullptr) == CUDA_SUCCESS);
  CHECK(mean == Encode(DType::kFloat16, {60000, 0x1p-24, 3}));
}

}  // namespace
}  // namespace hvd::cuda
