#ifndef HVD_CLIENT_RUNTIME_DEMAND_H_
#define HVD_CLIENT_RUNTIME_DEMAND_H_

#include "client/runtime/agent_link.h"
#include "client/runtime/op.h"

namespace hvd {

// Counts the operation in the host's demand until it is done, so that the host's other ranks work
// in the background for it. From any thread.
void Urge(const AgentLink& link, Op& op);

// Wakes the progress threads of the host's ranks, and the agent if it has requests to read. From
// any thread.
void WakePeers(const AgentLink& link);

}  // namespace hvd

#endif  // HVD_CLIENT_RUNTIME_DEMAND_H_
