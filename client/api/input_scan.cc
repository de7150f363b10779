#include "client/api/input_scan.h"

#include <algorithm>
#include <chrono>

#include "client/api/survey.h"

namespace hvd {
namespace {

// For a program that has stopped training, and so no longer takes them.
constexpr size_t kMostSightings = 1 << 16;

// How many elements lie side by side from the tensor's address on, in whatever order of dimensions.
int64_t CountAdjacent(const hvd_tensor& tensor, int64_t elements) {
  if (tensor.strides == nullptr || elements == 0) return elements;
  int64_t adjacent = 1;
  for (int axis = tensor.ndim - 1; axis >= 0; --axis) {
    if (tensor.shape[axis] == 1 || tensor.strides[axis] != adjacent) continue;
    adjacent *= tensor.shape[axis];
    if (adjacent == elements) break;
    axis = tensor.ndim;  // The next larger stride may be any other dimension's.
  }
  return adjacent;
}

}  // namespace

void InputScan::ScanIfSum(const hvd_request& request) {
  const bool is_sum = request.reduce_op == HVD_AVERAGE || request.reduce_op == HVD_SUM;
  const bool takes_gradients = request.kind == HVD_ALLREDUCE || request.kind == HVD_REDUCE_SHARES;
  if (!takes_gradients || !is_sum || request.name == nullptr) return;
  const auto began = std::chrono::steady_clock::now();
  const size_t limit = limit_.load(std::memory_order_relaxed);
  for (const hvd_tensor& tensor : std::span(request.inputs, request.tensor_count)) {
    if (tensor.device != HVD_CPU) continue;
    const auto dtype = static_cast<DType>(tensor.dtype);
    int64_t elements = 1;
    for (const int64_t length : std::span(tensor.shape, tensor.ndim)) elements *= length;
    const size_t count = std::min<size_t>(CountAdjacent(tensor, elements), limit / SizeOf(dtype));
    if (AreFinite({static_cast<const std::byte*>(tensor.data), count * SizeOf(dtype)}, dtype))
      continue;
    const std::lock_guard lock(mutex_);
    if (sightings_.size() < kMostSightings) sightings_.push_back({tensor.data, elements});
  }
  nanos_.fetch_add((std::chrono::steady_clock::now() - began).count(), std::memory_order_relaxed);
}

size_t InputScan::Take(std::span<hvd_sighting> sightings) {
  const std::lock_guard lock(mutex_);
  const size_t count = std::min(sightings.size(), sightings_.size());
  std::copy_n(sightings_.rbegin(), count, sightings.begin());
  sightings_.resize(sightings_.size() - count);
  return count;
}

}  // namespace hvd
