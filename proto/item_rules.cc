#include "proto/item_rules.h"

#include <algorithm>
#include <vector>

#include "absl/strings/str_cat.h"
#include "proto/splits.h"

namespace hvd {

absl::Status Impossible(const Request& request, absl::string_view reason) {
  return absl::FailedPreconditionError(absl::StrCat(request.name, ": ", reason));
}

absl::Status CheckSignature(const Request& request) {
  const Signature& signature = request.signature;
  const bool cuts_rows = signature.RowsPerMember(1) > 0 || signature.kind == Kind::kReducescatter;
  const auto is_scalar = [](const TensorSpec& tensor) { return tensor.shape.empty(); };
  if (cuts_rows && std::ranges::any_of(signature.tensors, is_scalar)) {
    return Impossible(request, absl::StrCat(NameOf(signature.kind),
                                            " needs tensors with at least one dimension"));
  }
  if (signature.kind != Kind::kAllreduce && signature.op == ReduceOp::kAdasum) {
    return Impossible(request, absl::StrCat(NameOf(signature.kind), " does not support Adasum"));
  }
  return absl::OkStatus();
}

bool SharesFit(const Signature& signature, int members) {
  if (!TraitsOf(signature.kind).has_shares) return true;
  if (signature.values.size() % 2 != 0) return false;
  int64_t undealt = 0;
  for (const TensorSpec& tensor : signature.tensors) undealt += tensor.elements();
  for (size_t index = 0; index < signature.values.size(); index += 2) {
    const int member = signature.values[index], count = signature.values[index + 1];
    if (member < 0 || member >= members || count <= 0) return false;
    undealt -= count;
  }
  return undealt == 0;
}

bool HasLargeGatheredResult(const Item& item, int members) {
  const Signature& signature = item.request->signature;
  if (item.rows.empty()) return false;
  // Only with uneven splits do the receivers differ. Doubles, since the sums may pass 64 bits.
  const bool uneven = signature.kind == Kind::kAlltoall && !Splits(item.rows, members).by_sender();
  std::vector<double> received(uneven ? members : 1);
  for (size_t index = 0; index < item.rows.size(); ++index) {
    received[index % received.size()] +=
        static_cast<double>(item.rows[index]) *
        static_cast<double>(signature.tensors[index % signature.tensors.size()].bytes());
  }
  // A scatter's result is a share of the root's rows. The others seldom give any.
  return std::ranges::max(received) / (signature.kind == Kind::kScatter ? members : 1) >=
         kLargeResultBytes;
}

}  // namespace hvd
