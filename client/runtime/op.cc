#include "client/runtime/op.h"

#include "absl/strings/str_cat.h"

namespace hvd {

absl::Status ErrorAbout(const Op& op, const absl::Status& error) {
  const std::string& name = op.request.name;
  return {error.code(),
          absl::StrCat(name.empty() ? NameOf(op.signature().kind) : name, ": ", error.message())};
}

absl::Status Refuse(const Op& op, absl::string_view message) {
  return ErrorAbout(op, absl::InvalidArgumentError(message));
}

}  // namespace hvd
