#ifndef HVD_CLIENT_RUNTIME_OP_H_
#define HVD_CLIENT_RUNTIME_OP_H_

#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "hvd/hvd.h"
#include "proto/records.h"
#include "window/device/gpu.h"
#include "window/tensor_view.h"

namespace hvd {

class Session;
struct NameEntry;
struct ProcessSet;

// A tensor that libhvd has allocated.
struct OwnedTensor {
  Dims shape;
  std::shared_ptr<std::byte> data;
};

// What an operation on a GPU needs besides.
struct DevicePart {
  std::shared_ptr<Gpu> gpu;
  void* submit_stream = nullptr;
  void* result_stream = nullptr;  // The stream on which the results were last ordered.
  uint64_t sequence = 0;          // Of `inputs_ready` among this rank's events.
  GpuEvent inputs_ready, results_ready;
};

}  // namespace hvd

// One collective of this rank. The submitting thread fills it in, the ledger owns `stage` and
// `entry`, and the thread that carries out the schedule writes the results before it sets kDone.
struct hvd_op {
  static constexpr uint32_t kDone = 1;
  static constexpr uint32_t kUrgent = 2;   // It is counted in the host's demand.
  static constexpr uint32_t kBlocked = 4;  // The agent has been told that a thread waits for it.
  enum class Stage { kSubmitted, kAtPlan, kScheduled };

  bool done() const { return flags.load() & kDone; }
  const hvd::Signature& signature() const { return request.signature; }

  hvd::Request request;  // An empty name asks the ledger for the next number.
  std::vector<int64_t> rows;
  std::optional<int64_t> rows_to_share;  // In an alltoall without splits.
  absl::InlinedVector<hvd::Operand, 1> operands;
  std::vector<int64_t> output_rows;  // Of the caller's outputs, where other ranks decide them.
  bool allocates_outputs = false;
  int device_ordinal = HVD_CPU;
  std::unique_ptr<hvd::DevicePart> device;
  std::function<void(hvd_op&)> on_done;

  Stage stage = Stage::kSubmitted;
  hvd::NameEntry* entry = nullptr;
  std::shared_ptr<hvd::ProcessSet> set;  // Until it is done.
  std::shared_ptr<const hvd::Item> plan_item;

  int64_t submitted_at = 0, scheduled_at = 0;     // Only for a timeline.
  std::chrono::steady_clock::time_point left_at;  // When a caller that does not wait submitted it.
  bool starts_batch = false;

  bool in_adasum = false;
  absl::Status status;
  std::vector<hvd::OwnedTensor> outputs;  // After `device`, which freeing them may need.
  std::vector<int64_t> received_splits;
  int64_t value = 0;
  std::atomic<uint32_t> flags{0};

  std::weak_ptr<hvd::Session> session;
  std::shared_ptr<hvd_op> callers_reference;  // Until hvd_op_free().
};

namespace hvd {

using Op = hvd_op;
using OpPtr = std::shared_ptr<Op>;

}  // namespace hvd

#endif  // HVD_CLIENT_RUNTIME_OP_H_
