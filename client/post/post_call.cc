#include "client/post/post_call.h"

#include "absl/strings/str_cat.h"

namespace hvd {
namespace {

std::string DescribeContents(const Contents& contents) {
  return absl::StrCat(NameOf(contents.dtype), "[", contents.elements, "]",
                      contents.on_device ? " on a GPU" : "");
}

}  // namespace

std::string PostCall::Describe(int rank) const {
  const std::string self = absl::StrCat("rank ", rank);
  const std::string other = peer == kAnyRank ? "any rank" : absl::StrCat("rank ", peer);
  return absl::StrCat(
      is_send ? "send" : "receive", label.name.empty() ? "" : absl::StrCat(" \"", label.name, "\""),
      " from ", is_send ? self : other, " to ", is_send ? other : self, " (tag ", label.tag, ")");
}

absl::Status PostCall::Mismatch(int rank, const Contents& theirs) const {
  return absl::FailedPreconditionError(absl::StrCat(
      Describe(rank), ": the ranks' calls are mismatched: rank ", is_send ? rank : peer, " sent ",
      DescribeContents(is_send ? contents : theirs), "; rank ", is_send ? peer : rank, " expected ",
      DescribeContents(is_send ? theirs : contents)));
}

}  // namespace hvd
