#ifndef HVD_CLIENT_RUNTIME_COMPLETER_H_
#define HVD_CLIENT_RUNTIME_COMPLETER_H_

#include "client/runtime/ledger.h"
#include "client/runtime/turn.h"

namespace hvd {

// The one place where an operation becomes done. Its callers must have the turn.
class Completer {
 public:
  Completer(const AgentLink& link, Ledger& ledger, TurnLock& turns)
      : link_(link), ledger_(ledger), turns_(turns) {}

  // An error that the operation already has takes precedence over `status`.
  void Finish(const OpPtr& op, const absl::Status& status);
  // Finish() for an operation that is not in the ledger, and has its status.
  void Announce(const OpPtr& op);
  // For a join or a change of process sets, which have fixed names. Does nothing unless this rank
  // has submitted that name.
  void FinishNamed(const char* name, int64_t value, const absl::Status& status = {});

 private:
  const AgentLink& link_;
  Ledger& ledger_;
  TurnLock& turns_;
};

}  // namespace hvd

#endif  // HVD_CLIENT_RUNTIME_COMPLETER_H_
