#ifndef HVD_CLIENT_RUNTIME_HUDDLES_H_
#define HVD_CLIENT_RUNTIME_HUDDLES_H_

#include "client/runtime/completer.h"
#include "client/runtime/ledger.h"

namespace hvd {

// Takes a blocking call to the set's huddle (window/huddle.h), unless it had better go to the
// agent. Returns whether it has. The caller must hold the ledger's lock.
bool TryJoinHuddle(const AgentLink& link, ProcessSet& set, const OpPtr& op);

enum class HuddlePatience { kWait, kGiveUp };

// If this rank is in a huddle of the set that is over, finishes the operation, queues it on the
// set's lane, or submits it to the agent. Returns whether it has. The caller must have the turn.
bool SettleHuddle(ProcessSet& set, HuddlePatience patience, Ledger& ledger, Completer& completer);

}  // namespace hvd

#endif  // HVD_CLIENT_RUNTIME_HUDDLES_H_
