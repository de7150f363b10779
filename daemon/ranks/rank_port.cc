#include "daemon/ranks/rank_port.h"

#include "absl/strings/str_cat.h"
#include "platform/local_socket.h"
#include "platform/status_macros.h"

namespace hvd {

void RankPort::Fetch() {
  ByteRing& ring = block().submissions;
  if (!ring.empty() && ring.Read(input_)) segment_.Wake(local_rank_);
}

absl::StatusOr<std::optional<RankRecord>> RankPort::Next() {
  std::optional<RankRecord> record;
  const auto frame = input_.Pop();
  if (frame ? !wire::Decode(*frame, record.emplace()) : input_.NextLength() > kMaxFrameBytes) {
    return absl::InternalError("wrote a malformed record to shared memory");
  }
  return record;
}

void RankPort::Send(const FrameQueue& frames, bool urgent) {
  (unsent_packets_.empty() ? output_ : unsent_packets_.back().frames_after).Append(frames.unread());
  urgent_ |= urgent;
}

void RankPort::SendPacket(std::string bytes, std::vector<SharedFd> descriptors) {
  unsent_packets_.push_back({std::move(bytes), std::move(descriptors), {}});
}

absl::Status RankPort::Flush() {
  absl::Status status = FlushPackets();
  FlushRecords();
  return status;
}

absl::Status RankPort::FlushPackets() {
  kernel_has_no_room_ = false;
  while (!unsent_packets_.empty() &&
         packets_sent_ - block().packets_taken.load() < kMostUntakenPackets) {
    const UnsentPacket& packet = unsent_packets_.front();
    std::vector<int> fds;
    for (const SharedFd& descriptor : packet.descriptors) fds.push_back(descriptor->get());
    HVD_ASSIGN_OR_RETURN(const bool sent, TrySendPacket(socket_, packet.bytes, fds));
    kernel_has_no_room_ = !sent;
    if (!sent) break;
    ++packets_sent_;
    output_.Append(packet.frames_after.unread());
    unsent_packets_.pop_front();
  }
  return absl::OkStatus();
}

void RankPort::FlushRecords() {
  const size_t before = output_.unread().size();
  if (before == 0) return;
  block().schedule.Write(output_);
  if (output_.unread().size() == before && !urgent_) return;
  if (urgent_) {
    segment_.Wake(local_rank_);
  } else {
    segment_.Notify(local_rank_);
  }
  urgent_ &= !output_.unread().empty() || !unsent_packets_.empty();
}

std::vector<std::string> RankPort::RecentNames() const {
  const uint64_t count = block().submitted.load();
  std::vector<std::string> names;
  const uint64_t first = count - std::min<uint64_t>(count, RankBlock::kRecentNames);
  for (uint64_t index = first; index != count; ++index) {
    std::string& name = names.emplace_back();
    // The rank may be overwriting the entry, which at worst mixes two names in a report.
    for (char& shared : block().recent[index % RankBlock::kRecentNames]) {
      const char letter = std::atomic_ref(shared).load(std::memory_order_relaxed);
      if (letter == '\0') break;
      name += letter;
    }
  }
  return names;
}

}  // namespace hvd
