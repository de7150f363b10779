#ifndef HVD_CLIENT_POST_LOCAL_MAIL_H_
#define HVD_CLIENT_POST_LOCAL_MAIL_H_

#include <deque>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "client/post/post_call.h"
#include "window/host_segment.h"
#include "window/post/post_segment.h"

namespace hvd {

// One rank's use of its host's mailboxes. It never blocks. Ranks are local ranks here.
class LocalMail {
 public:
  // Which of the addressee's threads an envelope wakes.
  enum class Urgency : uint8_t {
    kCallers,  // Only those that wait, since the envelope leaves no work to do.
    kDemand,   // Also the progress thread, as for a collective: see HostSegment::Notify().
    kAlways,   // The progress thread in any case.
  };
  // `piece` is null unless the cell has room for one.
  using Reader = absl::FunctionRef<absl::Status(int sender, Envelope&, const std::byte* piece)>;

  LocalMail(const HostSegment& host, const PostSegment& post, int self)
      : host_(host), post_(post), self_(self), own_(post.mailbox(self)) {}

  // Envelopes arrive in the order of these calls. Without a free cell they join the backlog.
  void Send(int addressee, const Envelope& envelope, Urgency urgency);
  bool has_backlog() const { return !backlog_.empty(); }
  // Returns whether any envelope has left.
  bool SendBacklog();
  // Sends the call's next bytes, unless all cells for pieces are lent out.
  bool SendPiece(int addressee, PostCall& call);

  bool has_unread() const { return own_.inbox.load() != 0 || own_.summoned.load(); }
  absl::Status Read(Reader reader);

 private:
  struct Unsent {
    int addressee;
    std::string envelope;
    Urgency urgency;
  };

  // The first free one of the cells from `begin` to `end`, or -1.
  int FindFreeCell(int begin, int end) const;
  void Lend(int index, int addressee, absl::string_view envelope, Urgency urgency);
  void Summon(int rank) const;
  absl::string_view Encode(const Envelope& envelope);

  const HostSegment& host_;
  const PostSegment& post_;
  const int self_;
  Mailbox& own_;
  std::deque<Unsent> backlog_;
  OutboundCopier copier_;
  // These two only keep their memory from one call to the next.
  std::string encoded_;
  std::vector<uint32_t> newest_first_;
};

}  // namespace hvd

#endif  // HVD_CLIENT_POST_LOCAL_MAIL_H_
