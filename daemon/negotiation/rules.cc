#include "daemon/negotiation/rules.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "daemon/negotiation/cargo.h"
#include "platform/status_macros.h"
#include "proto/item_rules.h"
#include "proto/splits.h"

namespace hvd {
namespace {

absl::Status CheckRows(const Request& request, const std::vector<int64_t>& rows, int members) {
  const Signature& signature = request.signature;
  if (!signature.HasRowsOf(rows.size(), members, members)) {
    return Impossible(request, "some rows are missing");
  }
  // In the short form of splits, a count stands for one block to each member.
  const bool by_sender = signature.kind == Kind::kAlltoall && Splits(rows, members).by_sender();
  const int64_t most = kMaxTensorElements / (by_sender ? members : 1);
  for (size_t index = 0; index < rows.size(); ++index) {
    const int64_t row = signature.tensors[index % signature.tensors.size()].elements();
    if (rows[index] < 0 || rows[index] > most / std::max<int64_t>(row, 1)) {
      return Impossible(request, "a tensor exceeds the limit of 2^40 elements");
    }
  }
  return absl::OkStatus();
}

absl::Status CheckItem(const Request& request, const std::vector<int64_t>& rows,
                       const RankSet& members) {
  const Signature& signature = request.signature;
  HVD_RETURN_IF_ERROR(CheckSignature(request));
  if (TraitsOf(signature.kind).rooted && !members.Contains(signature.root)) {
    return Impossible(request, absl::StrCat("the root, rank ", signature.root, ", is no member"));
  }
  if (!SharesFit(signature, members.size())) return Impossible(request, "its shares are malformed");
  return CheckRows(request, rows, members.size());
}

std::string Disagreement(const Ready& ready) {
  constexpr size_t kMostClaims = 8, kMostText = 2000;
  std::vector<const Claim*> claims;
  for (const Claim& claim : ready.claims) claims.push_back(&claim);
  std::ranges::sort(claims, {}, [](const Claim* claim) { return claim->ranks.runs()[0].begin; });
  std::string text = "the ranks' calls are mismatched";
  for (size_t index = 0; index < std::min(claims.size(), kMostClaims); ++index) {
    absl::StrAppend(&text, index == 0 ? ": " : "; ", claims[index]->ranks.Describe(), " sent ",
                    claims[index]->request->signature.Describe().substr(0, kMostText));
  }
  return claims.size() > kMostClaims ? text + "; ..." : text;
}

}  // namespace

absl::Status CheckClaims(const Ready& ready, const RankSet& members) {
  const Request& request = ready.request();
  for (const Claim& claim : ready.claims) {
    if (const int64_t bytes = claim.request->signature.unallocated_bytes; bytes != 0) {
      return absl::ResourceExhaustedError(absl::StrCat(request.name,
                                                       ": out of memory: ", claim.ranks.Describe(),
                                                       " can't allocate ", bytes, " bytes"));
    }
  }
  if (ready.claims.size() > 1) return Impossible(request, Disagreement(ready));
  const Claim& claim = ready.claims.front();
  const Kind kind = request.signature.kind;
  if (claim.ranks != members && kind != Kind::kAllreduce && kind != Kind::kBarrier) {
    return Impossible(
        request, absl::StrCat(NameOf(kind), " is not supported while ranks are in ", "join(), and ",
                              (members - claim.ranks).Describe(), " joined"));
  }
  return CheckItem(request, claim.rows, members);
}

absl::Status CheckBatch(const Batch& batch, const RankSet& members) {
  size_t tensors = 0;
  for (const Item& item : batch.items) {
    const Request& request = *item.request;
    tensors += request.signature.tensors.size();
    if (!TraitsOf(request.signature.kind).batched || tensors > kMaxGroupTensors ||
        (&item != batch.items.data() && !CanFuse(batch.first(), request))) {
      return Impossible(request, "it does not belong in its batch");
    }
    HVD_RETURN_IF_ERROR(CheckItem(request, item.rows, members));
  }
  if (!batch.cargo.empty() &&
      (batch.items.size() > 1 || batch.sizes_only ||
       batch.items[0].rows.size() !=
           members.size() * batch.first().signature.RowsPerMember(members.size()) ||
       !IsCargoOf(batch.cargo, batch.first().signature, members, batch.items[0].rows))) {
    return Impossible(batch.first(), "its parcels are malformed");
  }
  return absl::OkStatus();
}

bool IsRankList(std::span<const int> ranks, int job_size) {
  return !ranks.empty() && ranks.front() >= 0 && ranks.back() < job_size &&
         std::ranges::adjacent_find(ranks, std::greater_equal()) == ranks.end();
}

bool CanFuse(const Request& a, const Request& b) {
  const Signature &x = a.signature, &y = b.signature;
  return TraitsOf(x.kind).fuses && a.set == b.set && x.kind == y.kind && x.op == y.op &&
         x.on_device == y.on_device && x.prescale == y.prescale && x.postscale == y.postscale &&
         x.root == y.root;
}

}  // namespace hvd
