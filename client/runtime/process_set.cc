#include "client/runtime/process_set.h"

#include "absl/strings/str_cat.h"

namespace hvd {

void ProcessSet::NotifyOthers(const HostSegment& host) const {
  const std::vector<int>& local_ranks = segment->local_ranks();
  for (const int local_rank : local_ranks) {
    if (local_rank != local_ranks[seat]) host.Notify(local_rank);
  }
}

absl::Status FitToSet(const Placement& placement, Op& op) {
  const Signature& signature = op.signature();
  if (signature.kind == Kind::kBroadcast && placement.MemberOf(signature.root) < 0) {
    return Refuse(op, absl::StrCat("the root, rank ", signature.root, ", is not in process set ",
                                   op.request.set));
  }
  const int members = placement.size();
  if (signature.kind == Kind::kAllgather &&
      members * std::ssize(signature.tensors) > kMaxAllgatherParts) {
    return Refuse(
        op, absl::StrCat("it gathers ", signature.tensors.size(), " tensors from each of ", members,
                         " ranks; the limit is ", kMaxAllgatherParts, " in all"));
  }
  if (signature.kind != Kind::kAlltoall) return absl::OkStatus();
  if (members > kMaxAlltoallRanks) {
    return Refuse(op, absl::StrCat("the set has ", members, " ranks; the limit for alltoall is ",
                                   kMaxAlltoallRanks));
  }
  if (op.rows_to_share) {
    if (*op.rows_to_share % members != 0) {
      return Refuse(op, absl::StrCat("without splits the first dimension, ", *op.rows_to_share,
                                     ", must be a multiple of the number of ranks, ", members));
    }
    op.rows.assign(members, *op.rows_to_share / members);
  }
  if (op.rows.size() != members) {
    return Refuse(op,
                  absl::StrCat("there are ", op.rows.size(), " splits for ", members, " ranks"));
  }
  return absl::OkStatus();
}

}  // namespace hvd
