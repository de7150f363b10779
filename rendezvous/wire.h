// Converts between the types of messages.h and those of rendezvous.proto.
#ifndef HVD_RENDEZVOUS_WIRE_H_
#define HVD_RENDEZVOUS_WIRE_H_

#include <optional>
#include <string>

#include "rendezvous/messages.h"

namespace hvd::wire {
class Notice;
class Request;
}  // namespace hvd::wire

namespace hvd::rendezvous {

inline constexpr int kMaxMessageBytes = 16 << 20;

// What each side signs with the token. They differ, so that no proof can be reflected.
inline std::string AgentClaim(const std::string& nonce) { return "rendezvous agent " + nonce; }
inline std::string ServerClaim(const std::string& nonce) { return "rendezvous server " + nonce; }

// The message with which the rendezvous refuses a host whose RPCs have another version.
std::string VersionComplaint(uint32_t protocol, const std::string& version);

void Encode(const Request& request, wire::Request& out);
void Encode(const Notice& notice, wire::Notice& out);
// Empty for the handshake's messages and for unknown ones.
std::optional<Request> Decode(const wire::Request& in);
std::optional<Notice> Decode(const wire::Notice& in);

}  // namespace hvd::rendezvous

#endif  // HVD_RENDEZVOUS_WIRE_H_
