#ifndef HVD_CLIENT_RUNTIME_AGENT_LINK_H_
#define HVD_CLIENT_RUNTIME_AGENT_LINK_H_

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "hvd/hvd.h"
#include "platform/process.h"
#include "proto/records.h"
#include "window/host_segment.h"
#include "window/set_segment.h"

namespace hvd {

// What a rank holds of its agent and of one generation. Nothing in this object changes after
// Join(), so any thread may use it. Receiving descriptors needs the executor's turn.
class AgentLink {
 public:
  // Starts the agent if none is running, and waits for the generation to form.
  static absl::StatusOr<std::unique_ptr<AgentLink>> Join(const Hello& hello,
                                                         const std::function<bool()>& interrupted);

  const std::string& host() const { return host_; }
  const Welcome& welcome() const { return welcome_; }
  const hvd_topology& topology() const { return topology_; }
  const HostSegment& segment() const { return *segment_; }
  RankBlock& own_block() const { return segment_->rank(topology_.local_rank); }

  // The next descriptor that the agent has sent, which the schedule has announced.
  absl::StatusOr<Fd> ReceiveDescriptor() const;
  absl::StatusOr<std::shared_ptr<const SetSegment>> ReceiveSet(std::vector<int> ranks) const;
  // An error that says what became of the agent, if it is gone.
  absl::Status CheckAgent() const;
  // Whether the agent has ended the generation, or has died.
  bool HasEnded() const;
  // Why the generation has ended, once its agent has said that it has.
  absl::Status Ended() const;
  // Tells the agent that this rank is gone, even if a forked child still has the socket.
  void HangUp() const;

 private:
  AgentLink(std::string host, Fd socket, Welcome welcome, std::vector<int> host_of_rank);

  // Lets the agent send another packet.
  void AcknowledgePacket() const;

  const std::string host_;
  const Fd socket_;
  const Welcome welcome_;
  const std::vector<int> host_of_rank_;
  const hvd_topology topology_;
  const WatchedProcess agent_;
  std::unique_ptr<HostSegment> segment_;
};

}  // namespace hvd

#endif  // HVD_CLIENT_RUNTIME_AGENT_LINK_H_
