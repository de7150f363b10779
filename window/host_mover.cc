#include "window/host_mover.h"

#include <algorithm>
#include <array>

#include "absl/container/inlined_vector.h"

namespace hvd {
namespace {

// Strided or prescaled tensors pass through a buffer that fits the first-level cache.
constexpr int64_t kStagingBytes = 8 << 10;

bool IsDirect(const TensorPart& part) { return part.view->data && part.view->contiguous(); }

// Carries out `count` elements of the move, from `at`. `own_input` and `own_output` stand for the
// rank's tensors, and are contiguous or null.
void ReduceRun(const Move& move, int64_t at, int64_t count, const std::byte* own_input,
               std::byte* own_output) {
  const int64_t offset = at * SizeOf(move.dtype);
  absl::InlinedVector<const void*, 16> inputs;
  absl::InlinedVector<void*, 16> outputs;
  if (own_output) outputs.push_back(own_output);
  if (move.result) outputs.push_back(move.result + offset);
  for (int row = 0; row <= move.row_count; ++row) {
    if (own_input && row == move.input_position) inputs.push_back(own_input);
    if (row == move.row_count) break;
    std::byte* elements = move.rows + row * move.row_bytes + offset;
    inputs.push_back(elements);
    if (move.overwrite_rows) outputs.push_back(elements);
  }
  if (!outputs.empty()) Reduce(move.dtype, move.op, inputs, outputs, count, move.scale);
}

}  // namespace

bool HostMover::TryCopy(const Move& move) {
  if (move.prescale != 1 || !move.scale.IsIdentity()) return false;
  const int64_t size = SizeOf(move.dtype);
  if (move.row_count == 0 && move.result && !move.output.view) {
    outbound_.Copy(*move.input.view, move.input.first, move.count, size, move.result);
    return true;
  }
  if (move.row_count == 1 && !move.input.view && move.output.view) {
    move.output.view->Write(move.output.first, move.count, size, move.rows);
    return true;
  }
  if (move.row_count == 0 && !move.result && move.output.view && IsDirect(move.input)) {
    const std::byte* from = move.input.view->data + move.input.first * size;
    if (IsDirect(move.output) && from == move.output.view->data + move.output.first * size) {
      return true;
    }
    move.output.view->Write(move.output.first, move.count, size, from);
    return true;
  }
  return false;
}

void HostMover::Add(const Move& move) {
  if (TryCopy(move)) return;
  const int64_t size = SizeOf(move.dtype);
  const bool has_output = move.output.view && move.output.view->data;
  const bool stage_input = move.input.view && (!IsDirect(move.input) || move.prescale != 1);
  const bool stage_output = has_output && !IsDirect(move.output);
  const int64_t run = stage_input || stage_output ? kStagingBytes / size : move.count;
  alignas(64) std::array<std::byte, kStagingBytes> staging;

  for (int64_t at = 0; at < move.count; at += run) {
    const int64_t count = std::min(run, move.count - at);
    const std::byte* input = nullptr;
    if (stage_input) {
      move.input.view->Read(move.input.first + at, count, size, staging.data());
      if (move.prescale != 1) {
        Reduce(move.dtype, ReduceOp::kSum, std::array<const void*, 1>{staging.data()},
               std::array<void*, 1>{staging.data()}, count, {.factor = move.prescale});
      }
      input = staging.data();
    } else if (move.input.view) {
      input = move.input.view->data + (move.input.first + at) * size;
    }
    std::byte* output = nullptr;
    if (has_output) {
      output =
          stage_output ? staging.data() : move.output.view->data + (move.output.first + at) * size;
    }
    ReduceRun(move, at, count, input, output);
    if (stage_output) move.output.view->Write(move.output.first + at, count, size, staging.data());
  }
}

}  // namespace hvd
