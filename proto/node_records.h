// What a rank and the standing node agent tell each other: one request and one reply per
// connection.
#ifndef HVD_PROTO_NODE_RECORDS_H_
#define HVD_PROTO_NODE_RECORDS_H_

#include <string>
#include <variant>
#include <vector>

#include "proto/records.h"

namespace hvd {

inline constexpr char kNodeSocket[] = "/run/hvd/agent.sock";

struct TicketRequest {
  std::string job;
  std::string token;  // The user's own, if any.
  bool needs_rendezvous = false;
  static void Fields(auto& self, auto& visit) {
    visit(self.job, self.token, self.needs_rendezvous);
  }
};

// Comes with the listening socket of the job's agent, and the rank's standard error.
struct AgentRequest {
  std::string directory;
  std::vector<Variable> variables;
  static void Fields(auto& self, auto& visit) { visit(self.directory, self.variables); }
};

struct NodeRequest {
  uint32_t protocol = kProtocolVersion;  // These two come first in every version.
  std::string version = kVersion;
  std::variant<TicketRequest, AgentRequest> body;
  static void Fields(auto& self, auto& visit) { visit(self.protocol, self.version, self.body); }
};

// What a rank needs to join its job. Every node issues the same ticket for one user's job, and no
// other user can get it.
struct Ticket {
  std::string job, token;
  std::string rendezvous_host;  // Empty if none was asked for, or the node has none.
  int rendezvous_port = 0;
  std::string credentials;
  static void Fields(auto& self, auto& visit) {
    visit(self.job, self.token, self.rendezvous_host, self.rendezvous_port, self.credentials);
  }
};

struct NodeReply {
  Outcome outcome;  // First, so that every version can read a refusal.
  Ticket ticket;
  static void Fields(auto& self, auto& visit) { visit(self.outcome, self.ticket); }
};

}  // namespace hvd

#endif  // HVD_PROTO_NODE_RECORDS_H_
