#include "platform/fd.h"

#include "platform/resource_limits.h"

namespace hvd {

absl::Status SystemError(const std::string& action, int error) {
  const bool exhausted = error == ENOMEM || error == ENOSPC;
  return {exhausted ? absl::StatusCode::kResourceExhausted : absl::StatusCode::kUnavailable,
          action + ": " + std::generic_category().message(error) + LimitsBehind(error)};
}

}  // namespace hvd
