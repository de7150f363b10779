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

// The fields that only GPU operations use.
struct DevicePart {
  std::shared_ptr<Gpu> gpu;
  std::optional<void*> submit_stream;  // Empty if the program's streams are unknown.
  std::vector<void*> result_streams;   // Those on which the results were ordered, in that order.
  uint64_t sequence = 0;  // How many events this rank had recorded with `inputs_ready`.
  GpuEvent inputs_ready, results_ready;
};

}  // namespace hvd

// One collective of this rank. Each group of fields says who may write it.
struct hvd_op {
  static constexpr uint32_t kDone = 1;
  static constexpr uint32_t kUrgent = 2;   // Counted in the host's demand.
  static constexpr uint32_t kBlocked = 4;  // The agent has been told that a thread waits for it.
  enum class Stage { kSubmitted, kAtPlan, kInHuddle, kScheduled };

  bool done() const { return flags.load() & kDone; }
  const hvd::Signature& signature() const { return request.signature; }

  // The submitting thread's, until Ledger::Submit() accepts the operation.
  hvd::Request request;  // If the name is empty, the ledger numbers the operation.
  std::vector<int64_t> rows;
  std::optional<int64_t> rows_to_share;  // In an alltoall without splits.
  std::vector<int64_t> output_rows;      // Of the caller's outputs, where other ranks decide them.
  bool allocates_outputs = false;
  absl::InlinedVector<int64_t, 1> input_elements;  // The signature may leave out their rows.
  bool is_message = false;  // A send or a receive, which the Messenger has in place of the ledger.
  int device_ordinal = HVD_CPU;
  bool finishes_on_gpu = false;                         // See HVD_FINISH_ON_GPU.
  std::chrono::steady_clock::time_point awaited_since;  // Only of a collective with a callback.
  std::chrono::steady_clock::time_point left_at;  // When a caller that does not wait submitted it.
  std::weak_ptr<hvd::Session> session;

  // Guarded by the ledger's lock.
  Stage stage = Stage::kSubmitted;
  bool waits_elsewhere = false;  // Counted in its set's `waiting_elsewhere`.
  hvd::NameEntry* entry = nullptr;
  std::shared_ptr<hvd::ProcessSet> set;  // Until the operation is done.
  std::shared_ptr<const hvd::Item> plan_item;
  int64_t submitted_at = 0, scheduled_at = 0;  // Only for a timeline.

  // The submitting thread's at first, then guarded by the executor's turn. Once kDone is set, the
  // caller may read them.
  absl::InlinedVector<hvd::Operand, 1> operands;
  std::unique_ptr<hvd::DevicePart> device;
  std::function<void(hvd_op&)> on_done;
  bool starts_batch = false, came_as_cargo = false, in_adasum = false, outputs_provided = false;
  int64_t unallocated_bytes = 0;  // The size of the output that could not be allocated.
  absl::Status status;
  std::vector<hvd::OwnedTensor> outputs;  // Declared after `device`, which freeing them may need.
  std::vector<int64_t> received_splits;
  int64_t value = 0;
  std::vector<std::shared_ptr<std::byte>> input_copies;  // See DetachFromCaller().
  std::string missing_ranks;                             // As the agent last reported them.

  std::atomic<uint32_t> flags{0};             // Any thread's.
  std::shared_ptr<hvd_op> callers_reference;  // The caller's, until hvd_op_free().
};

namespace hvd {

using Op = hvd_op;
using OpPtr = std::shared_ptr<Op>;

// `error`, with the operation's name before its message.
absl::Status ErrorAbout(const Op& op, const absl::Status& error);
// Such an error for a wrong call.
absl::Status Refuse(const Op& op, absl::string_view message);

}  // namespace hvd

#endif  // HVD_CLIENT_RUNTIME_OP_H_
