#include "client/runtime/process_set.h"

#include "absl/strings/str_cat.h"
#include "proto/item_rules.h"
#include "proto/splits.h"

namespace hvd {

void ProcessSet::NotifyOthers(const HostSegment& host) const {
  const std::vector<int>& local_ranks = segment->local_ranks();
  for (const int local_rank : local_ranks) {
    if (local_rank != local_ranks[seat]) host.Notify(local_rank);
  }
}

absl::Status FitToSet(const Placement& placement, Op& op) {
  const Signature& signature = op.signature();
  if (TraitsOf(signature.kind).rooted && placement.MemberOf(signature.root) < 0) {
    return Refuse(op, absl::StrCat("the root, rank ", signature.root, ", is not in process set ",
                                   op.request.set));
  }
  const int members = placement.size();
  if (!SharesFit(signature, members)) {
    return Refuse(op, absl::StrCat("the shares must give each element to one of the set's ",
                                   members, " members"));
  }
  if (signature.kind != Kind::kAlltoall) {
    if (members * signature.RowsPerMember(members) <= kMaxAllgatherParts) return absl::OkStatus();
    return Refuse(
        op, absl::StrCat("it has ", signature.tensors.size(), " tensors for each of ", members,
                         " ranks; the limit is ", kMaxAllgatherParts, " in all"));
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
  if (members > kMaxAlltoallRanks && !AreEven(op.rows)) {
    return Refuse(op, absl::StrCat("the set has ", members,
                                   " ranks; the limit for uneven splits is ", kMaxAlltoallRanks));
  }
  return absl::OkStatus();
}

}  // namespace hvd
