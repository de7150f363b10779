// Ordered messages to and from each peer, over one endpoint.
//
// A message is cut into pieces, which are numbered in each direction and posted in that order. The
// provider has a limited number of slots for posted pieces. Each peer has one slot of its own in
// each direction and borrows more from a few spare ones, so a slow peer never holds up another.
#ifndef HVD_BACKENDS_FABRIC_MESSENGER_H_
#define HVD_BACKENDS_FABRIC_MESSENGER_H_

#include <array>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <utility>

#include "backends/algorithms/transport_options.h"
#include "backends/fabric/endpoint.h"
#include "backends/fabric/pulse.h"
#include "backends/fabric/tags.h"

namespace hvd::fabric {

// Nothing here blocks, and one thread at a time may use it. Once it is destroyed, no message's
// memory is touched again.
class Messenger {
 public:
  // What has gone wrong between this site and another.
  struct Fault {
    int site = 0;
    absl::Status status;
  };

  static absl::StatusOr<std::unique_ptr<Messenger>> Open(const TransportOptions& job,
                                                         const Options& options);

  Endpoint& endpoint() { return *endpoint_; }
  // What two sites must have in common, in words.
  std::string Protocol() const;

  // Of two sites, the lower speaks first: the higher sends nothing until its first receive is done.
  // So a provider with connections never has to settle two that cross.
  absl::Status AddPeer(int site, const std::string& address);
  void Send(int site, std::span<const std::byte> data);
  // Returns a ticket for HasReceived().
  uint64_t Receive(int site, std::span<std::byte> data);
  bool HasReceived(int site, uint64_t ticket) const;
  bool HasSentAll() const { return sends_.unfinished == 0; }
  bool IsIdle() const { return HasSentAll() && receives_.unfinished == 0; }

  // Returns whether a piece has finished. An error is the endpoint's own.
  absl::StatusOr<bool> Progress();
  // Call it once in each of Pulse's periods.
  void BeatAndListen();
  // Whether the provider has refused something, which no event may prompt to post again.
  bool must_retry() const { return must_retry_; }
  const std::optional<Fault>& first_fault() const { return first_fault_; }

  // A finished send may still be in a local buffer. This returns true once each peer has got all,
  // or has left. Repeat it, with Progress(), until then.
  bool TakeLeave();

 private:
  enum class Role : uint8_t { kSentPiece, kReceivedPiece, kSentBeat, kReceivedBeat };
  enum class State : uint8_t { kUnposted, kPosted, kFinished };

  struct Work : Operation {
    Role role = Role::kReceivedBeat;
    State state = State::kUnposted;
    int site = 0;
    bool has_spare_slot = false;
  };
  struct BeatWork : Work {
    Beat beat;
  };
  // One direction of one peer. The counts are of pieces, from the first one ever.
  struct Queue {
    uint64_t started() const { return finished + pieces.size(); }

    std::deque<Work> pieces;  // From the oldest unfinished one. They never move in memory.
    uint64_t finished = 0;
    uint64_t posted = 0;
    bool own_slot_is_taken = false;
  };
  struct Peer {
    fi_addr_t address = FI_ADDR_NOTAVAIL;
    uint64_t key = 0;
    Queue sends;
    Queue receives;
    Pulse pulse;
    BeatWork beat;
    BeatWork farewell;
  };
  // One direction of all peers.
  struct Direction {
    Role role;
    Queue Peer::*queue;
    size_t spare_slots = 0;
    size_t unfinished = 0;
    std::set<int> backlog;  // The sites that have unposted pieces.
  };

  static constexpr size_t kBeatReceives = 8;

  Messenger(const TransportOptions& job, const Options& options,
            std::unique_ptr<Endpoint> endpoint);

  bool MaySendTo(int site, const Peer& peer) const;
  void Enqueue(Direction& direction, int site, std::span<std::byte> data);
  // Returns whether all the site's pieces are posted now.
  bool PostPieces(Direction& direction, int site);
  void PostBeat(int site, BeatWork& work, bool is_farewell);
  absl::Status PostAll();
  // Returns whether it was a piece that finished.
  bool OnSuccess(Work& work, const Completion& completion);
  void OnError(const Completion& completion);
  void Finish(Direction& direction, Work& piece);
  void Blame(int site, absl::Status status);

  const int site_;
  const Tags tags_;
  const uint64_t own_key_;
  const size_t piece_bytes_;
  size_t most_peers_ = 0;
  std::map<int, Peer> peers_;
  Direction sends_{Role::kSentPiece, &Peer::sends};
  Direction receives_{Role::kReceivedPiece, &Peer::receives};
  std::array<BeatWork, kBeatReceives> incoming_beats_;
  bool must_retry_ = false;
  std::optional<Fault> first_fault_;
  std::string complaint_;               // The provider's last error that names no peer.
  std::unique_ptr<Endpoint> endpoint_;  // Last, so that it closes while its operations exist.
};

}  // namespace hvd::fabric

#endif  // HVD_BACKENDS_FABRIC_MESSENGER_H_
