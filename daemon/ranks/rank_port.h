#ifndef HVD_DAEMON_RANKS_RANK_PORT_H_
#define HVD_DAEMON_RANKS_RANK_PORT_H_

#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "proto/records.h"
#include "window/host_segment.h"

namespace hvd {

// The agent's end of one rank's rings. It never blocks, and trusts nothing that it reads.
class RankPort {
 public:
  RankPort(const HostSegment& segment, int local_rank)
      : segment_(segment), local_rank_(local_rank) {}

  RankBlock& block() const { return segment_.rank(local_rank_); }

  // Takes in what the rank has written so far.
  void Fetch();
  // The next whole record of that, if there is one.
  absl::StatusOr<std::optional<RankRecord>> Next();

  // `frames` is one or more encoded records. The rank is woken for urgent ones even if nobody
  // waits.
  void Send(const FrameQueue& frames, bool urgent);
  void Flush();

  // The names that the rank has last submitted, oldest first.
  std::string DescribeRecent() const;

 private:
  const HostSegment& segment_;
  const int local_rank_;
  FrameQueue input_, output_;
  bool urgent_ = false;
};

}  // namespace hvd

#endif  // HVD_DAEMON_RANKS_RANK_PORT_H_
