// The rules about a collective that need no knowledge of the job. The root applies them, and so do
// ranks that agree without it.
#ifndef HVD_PROTO_ITEM_RULES_H_
#define HVD_PROTO_ITEM_RULES_H_

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "proto/records.h"

namespace hvd {

// The error that every member gets for a collective that can't run.
absl::Status Impossible(const Request& request, absl::string_view reason);
// Whether the kind is defined for those tensors and that operation.
absl::Status CheckSignature(const Request& request);
// Whether each element goes to exactly one of so many members. True for the kinds without shares.
bool SharesFit(const Signature& signature, int members);
// Whether the row counts give some member a result of kLargeResultBytes or more.
bool HasLargeGatheredResult(const Item& item, int members);

}  // namespace hvd

#endif  // HVD_PROTO_ITEM_RULES_H_
