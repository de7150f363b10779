// A rank's requests to the host's standing agent. Both give kNotFound where there is none.
#ifndef HVD_CLIENT_BOOTSTRAP_NODE_LINK_H_
#define HVD_CLIENT_BOOTSTRAP_NODE_LINK_H_

#include "absl/status/statusor.h"
#include "platform/fd.h"
#include "proto/node_records.h"

namespace hvd {

absl::StatusOr<Ticket> AskNodeForTicket(TicketRequest request);
// Also gives kNotFound if the rank must start the agent itself, as root's ranks must.
absl::Status AskNodeForAgent(const Hello& hello, const Fd& listener);

}  // namespace hvd

#endif  // HVD_CLIENT_BOOTSTRAP_NODE_LINK_H_
