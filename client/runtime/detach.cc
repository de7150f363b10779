#include "client/runtime/detach.h"

#include <utility>
#include <vector>

#include "client/runtime/outputs.h"

namespace hvd {

bool DetachFromCaller(Op& op) {
  // Only a thread with the turn changes the stage of an operation that has been submitted.
  if (op.stage == Op::Stage::kScheduled || op.device || op.in_adasum ||
      op.input_elements.size() != op.operands.size()) {
    return false;
  }
  std::vector<std::shared_ptr<std::byte>> copies;
  for (size_t i = 0; i < op.operands.size(); ++i) {
    const int64_t element_bytes = SizeOf(op.signature().tensors[i].dtype);
    auto copy = AllocateOnHost(op.input_elements[i] * element_bytes);
    if (!copy.ok()) return false;
    op.operands[i].input.Read(0, op.input_elements[i], element_bytes, copy->get());
    copies.push_back(*std::move(copy));
  }
  for (size_t i = 0; i < op.operands.size(); ++i) {
    op.operands[i] = {.input = {.data = copies[i].get()}};
  }
  op.input_copies = std::move(copies);
  op.status.Update(ErrorAbout(op, absl::AbortedError("the caller has abandoned it")));
  return true;
}

}  // namespace hvd
