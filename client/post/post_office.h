#ifndef HVD_CLIENT_POST_POST_OFFICE_H_
#define HVD_CLIENT_POST_POST_OFFICE_H_

#include <array>
#include <deque>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "client/post/local_mail.h"
#include "client/post/matcher.h"

namespace hvd {

// Takes one rank's sends and receives through the protocol of proto/post.h. It never blocks, and is
// for one thread at a time. An error from any method means that a peer has broken the protocol.
class PostOffice {
 public:
  // What a sender may have enclosed in unanswered offers, which bounds its receivers' memory.
  static constexpr int64_t kMostUnansweredBytes = 1 << 20;

  // The rest of the rank. None of these may use the office.
  class Owner {
   public:
    virtual void SendToAgent(Mail mail) = 0;
    // The call has found its partner.
    virtual void OnMatched(const PostCall& call) = 0;
    // Each call leaves through one of these two. The office moves no bytes on GPUs.
    virtual void Finish(const PostCall& call, const absl::Status& status) = 0;
    virtual void MoveOnGpu(PostCallPtr call) = 0;

   protected:
    ~Owner() = default;
  };

  // `local_ranks` holds the global ranks of this host, ascending.
  PostOffice(Owner& owner, const HostSegment& host, const PostSegment& post, int rank,
             std::vector<int> local_ranks);

  void Add(PostCallPtr call);
  // For mail from another host.
  absl::Status Receive(const Mail& mail);
  // Does a little of what can be done. Returns whether there was anything.
  absl::StatusOr<bool> Advance();
  // Whether envelopes wait for room, which may outlast the calls that they are about.
  bool has_backlog() const { return local_.has_backlog(); }

  // Fails the chosen calls that have no partner yet, each with its `reason()`. A send does so
  // only once its receiver has confirmed that. Matched calls go on.
  void Withdraw(absl::FunctionRef<bool(const PostCall&)> chosen,
                absl::FunctionRef<absl::Status(const PostCall&)> reason);
  // The operation's call if that has no partner yet, or null.
  const PostCall* FindUnmatched(const hvd_op* op) const;

 private:
  using Urgency = LocalMail::Urgency;
  struct Docked {
    PostCallPtr call;
    uint64_t step = 0;
  };

  // -1 for a rank on another host.
  int LocalRankOf(int rank) const;
  void Post(int addressee, const Envelope& envelope, Urgency urgency);
  void MakeOffer(PostCallPtr send);
  void Accept(Matcher::Pairing pairing);
  absl::Status Open(int sender, Envelope& envelope, const std::byte* piece);
  absl::Status OnAnswer(int receiver, const Answer& answer);
  absl::Status OnPiece(int sender, int64_t id, const std::byte* piece);
  absl::Status OnShipment(int peer, const Shipment& shipment);
  // Null if there is no such offer.
  PostCallPtr TakeOffered(int receiver, int64_t id);
  bool SendPiece();
  bool MoveAtDock(int dock, bool outbound);

  Owner& owner_;
  const PostSegment& post_;
  const int rank_;
  const std::vector<int> local_ranks_;
  LocalMail local_;
  Matcher matcher_;
  OutboundCopier copier_;

  int64_t offers_made_ = 0;
  int64_t unanswered_bytes_ = 0;
  absl::flat_hash_map<int64_t, PostCallPtr> offered_;  // By id.
  std::deque<PostCallPtr> sending_;                    // Accepted within the host.
  // Receives that wait for pieces or for a shipment, by sender and id.
  absl::flat_hash_map<std::pair<int, int64_t>, PostCallPtr> accepted_;
  // By dock, then inbound and outbound. Each queue is in the order of its steps.
  std::array<std::array<std::deque<Docked>, 2>, kDocks> docked_;
  int docked_count_ = 0;
};

}  // namespace hvd

#endif  // HVD_CLIENT_POST_POST_OFFICE_H_
