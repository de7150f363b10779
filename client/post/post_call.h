#ifndef HVD_CLIENT_POST_POST_CALL_H_
#define HVD_CLIENT_POST_POST_CALL_H_

#include <algorithm>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "hvd/hvd.h"
#include "proto/post.h"
#include "window/outbound_copier.h"
#include "window/tensor_view.h"

namespace hvd {

// One send or receive of this rank, as the post sees it.
struct PostCall {
  bool is_send = false;
  int peer = kAnyRank;  // A global rank. A receive from any rank learns it when it is matched.
  Label label;
  Contents contents;
  const TensorView* view = nullptr;  // It belongs to `op`.
  bool has_callback = false;
  bool in_set_of_two = false;
  hvd_op* op = nullptr;

  int64_t id = 0;  // Of the offer.
  int64_t moved_bytes = 0;
  absl::Status withdrawal;  // Why a send has asked for its offer back, if it has.

  int64_t bytes_left() const { return contents.bytes() - moved_bytes; }
  // Each copies the tensor's next bytes, at most `room`, which must hold whole elements.
  void CopyTo(std::byte* to, int64_t room, OutboundCopier& copier) {
    const int64_t size = SizeOf(contents.dtype), bytes = std::min(room, bytes_left());
    copier.Copy(*view, moved_bytes / size, bytes / size, size, to);
    moved_bytes += bytes;
  }
  void CopyFrom(const std::byte* from, int64_t room) {
    const int64_t size = SizeOf(contents.dtype), bytes = std::min(room, bytes_left());
    view->Write(moved_bytes / size, bytes / size, size, from);
    moved_bytes += bytes;
  }

  // Such as "send from rank 0 to rank 1 (tag 7)". `rank` is this rank.
  std::string Describe(int rank) const;
  // The error for a peer whose tensor is `theirs`.
  absl::Status Mismatch(int rank, const Contents& theirs) const;
};

using PostCallPtr = std::unique_ptr<PostCall>;

}  // namespace hvd

#endif  // HVD_CLIENT_POST_POST_CALL_H_
