#ifndef HVD_CLIENT_RUNTIME_MESSENGER_H_
#define HVD_CLIENT_RUNTIME_MESSENGER_H_

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "client/post/post_office.h"
#include "client/runtime/completer.h"

namespace hvd {

// A rank's sends and receives as operations. It ties the PostOffice to the session's sets, its
// agent and its GPU. Guarded by the turn.
class Messenger final : private PostOffice::Owner {
 public:
  Messenger(const AgentLink& link, Ledger& ledger, TurnLock& turns, Completer& completer)
      : link_(link), ledger_(ledger), turns_(turns), completer_(completer) {}

  // Takes the post's segment from the agent, which sends it after the global set's.
  absl::Status Open();
  // An error refuses the operation alone.
  absl::Status Submit(const OpPtr& op, PostCallPtr call);
  // After an error from these two, the session must end.
  absl::Status Receive(const Mail& mail);
  absl::StatusOr<bool> Advance();
  // Whether another rank waits for this one to read its mail. Needs no turn.
  bool summoned() const { return segment_->mailbox(link_.topology().local_rank).summoned.load(); }

  // Does nothing once the operation has found its partner.
  void NoteBlocked(const Op& op, std::string location);
  // Fails the operation if it is a receive that has no partner, and returns whether it was.
  bool WithdrawReceive(const Op& op);

  void AddPairSet(const SetAdded& added);
  void RemoveSet(int id);
  // Close() refuses later operations, and fails those that have no partner. End() fails all.
  void Close(const absl::Status& reason);
  void End(const absl::Status& reason);

 private:
  // The route for GPU tensors between this rank and one other: see kPairSetName.
  struct Pair {
    std::optional<int> set;
    std::vector<PostCallPtr> waiting;  // For the set.
  };

  void SendToAgent(Mail mail) override { ledger_.Send(std::move(mail)); }
  void OnMatched(const PostCall& call) override;
  void Finish(const PostCall& call, const absl::Status& status) override;
  void MoveOnGpu(PostCallPtr call) override;

  void BroadcastOnGpu(const PostCall& call, int set);
  void Complete(const OpPtr& op, const absl::Status& status);
  void CountBacklog();
  absl::Status SetWasRemoved(const PostCall& call) const;
  int rank() const { return link_.topology().rank; }

  const AgentLink& link_;
  Ledger& ledger_;
  TurnLock& turns_;
  Completer& completer_;

  std::optional<PostSegment> segment_;
  std::optional<PostOffice> office_;  // Until the end.
  // The operations that have a PostCall. The ledger counts them as in flight, as it does those that
  // have gone on to the GPU.
  absl::flat_hash_map<const Op*, OpPtr> ops_;
  absl::flat_hash_map<int, int64_t> removals_;  // By the id of a set.
  std::map<int, Pair> pairs_;                   // By the other rank.
  bool backlog_counted_ = false;
  absl::Status closed_;
};

}  // namespace hvd

#endif  // HVD_CLIENT_RUNTIME_MESSENGER_H_
