#ifndef HVD_PLATFORM_STATUS_MACROS_H_
#define HVD_PLATFORM_STATUS_MACROS_H_

#include <utility>

#include "absl/status/status.h"

#define HVD_RETURN_IF_ERROR(expression)                               \
  do {                                                                \
    if (absl::Status hvd_status_ = (expression); !hvd_status_.ok()) { \
      return hvd_status_;                                             \
    }                                                                 \
  } while (false)

#define HVD_PASTE_EXPANDED(a, b) a##b
#define HVD_PASTE(a, b) HVD_PASTE_EXPANDED(a, b)

// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define HVD_ASSIGN_OR_RETURN(target, expression)                                        \
  auto HVD_PASTE(result_, __LINE__) = (expression);                                     \
  if (!HVD_PASTE(result_, __LINE__).ok()) return HVD_PASTE(result_, __LINE__).status(); \
  target = *std::move(HVD_PASTE(result_, __LINE__))
// NOLINTEND(bugprone-macro-parentheses)

#endif  // HVD_PLATFORM_STATUS_MACROS_H_
