#include "client/runtime/detach.h"

#include "client/runtime/outputs.h"

namespace hvd {

bool DetachFromCaller(Op& op) {
  // Only a thread with the turn changes the stage of an operation that has been submitted.
  if (op.stage == Op::Stage::kScheduled || op.device || op.in_adasum ||
      op.input_elements.size() != op.operands.size()) {
    return false;
  }
  for (int index = 0; index < op.operands.size(); ++index) {
    if (!CopyInput(index, op).ok()) return false;
  }
  for (Operand& operand : op.operands) operand.output = {};
  op.status.Update(ErrorAbout(op, absl::AbortedError("the caller has abandoned it")));
  return true;
}

}  // namespace hvd
