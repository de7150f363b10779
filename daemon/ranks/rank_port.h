#ifndef HVD_DAEMON_RANKS_RANK_PORT_H_
#define HVD_DAEMON_RANKS_RANK_PORT_H_

#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/records.h"
#include "window/host_segment.h"

namespace hvd {

// The agent's end of one rank's rings and socket. It never blocks, and trusts nothing that it
// reads.
class RankPort {
 public:
  // The kernel limits the descriptors in flight for each user. So a rank that is stopped may hold
  // only this many packets, and leaves the rest of the allowance to other ranks.
  static constexpr uint32_t kMostUntakenPackets = 128;

  RankPort(const HostSegment& segment, int local_rank, const Fd& socket)
      : segment_(segment), local_rank_(local_rank), socket_(socket) {}

  RankBlock& block() const { return segment_.rank(local_rank_); }

  // Copies in what the rank has written to its ring so far.
  void Fetch();
  // The next whole record among the fetched bytes, if there is one.
  absl::StatusOr<std::optional<RankRecord>> Next();

  // Queues one or more encoded records. For urgent ones the rank is woken even if nobody waits.
  void Send(const FrameQueue& frames, bool urgent);
  // Queues a packet for the socket. Records that are queued later never overtake it, so the rank
  // finds the packet there when a record announces it.
  void SendPacket(std::string bytes, std::vector<SharedFd> descriptors);
  // Passes on as much of what is queued as the rank has room for. The rank raises the agent's
  // signal when it has made more room.
  absl::Status Flush();
  // Whether the last Flush() was held up by the kernel, and not by the rank.
  bool kernel_has_no_room() const { return kernel_has_no_room_; }

  // The names that the rank has last submitted, oldest first.
  std::vector<std::string> RecentNames() const;

 private:
  struct UnsentPacket {
    std::string bytes;
    std::vector<SharedFd> descriptors;
    FrameQueue frames_after;  // The records that were queued before the next packet.
  };

  absl::Status FlushPackets();
  void FlushRecords();

  const HostSegment& segment_;
  const int local_rank_;
  const Fd& socket_;
  FrameQueue input_, output_;
  std::deque<UnsentPacket> unsent_packets_;
  uint32_t packets_sent_ = 0;
  bool kernel_has_no_room_ = false;
  bool urgent_ = false;
};

}  // namespace hvd

#endif  // HVD_DAEMON_RANKS_RANK_PORT_H_
