#include "client/runtime/completer.h"

namespace hvd {

void Completer::Finish(const OpPtr& op, const absl::Status& status) {
  turns_.CheckHeld();
  op->status.Update(status);
  ledger_.Retire(*op);
  // A graph waits in no call of ours. Its wait is that for the last of its collectives.
  RankBlock& block = link_.own_block();
  if (op->awaited_since.time_since_epoch().count() != 0 && ledger_.in_flight() == 0 &&
      block.callers == 0) {
    const auto waited = std::chrono::steady_clock::now() - op->awaited_since;
    block.waited_nanos.fetch_add(waited.count(), std::memory_order_relaxed);
  }
  Announce(op);
}

void Completer::Announce(const OpPtr& op) {
  if (op->on_done) turns_.AfterTurn([op] { std::exchange(op->on_done, {})(*op); });
  const uint32_t flags = op->flags.fetch_or(Op::kDone);
  if (flags & Op::kUrgent) link_.segment().host().demand.fetch_sub(1);
  if (flags & Op::kBlocked) ledger_.Send(Blocked{});
  link_.own_block().caller_bell.Ring();
}

void Completer::FinishNamed(const char* name, int64_t value, const absl::Status& status) {
  if (const OpPtr op = ledger_.Claim(kGlobalSet, name)) {
    op->value = value;
    Finish(op, status);
  }
}

}  // namespace hvd
