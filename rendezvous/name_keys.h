// Each generation's store has a key for the name of each host, for those whose roster lacks it.
#ifndef HVD_RENDEZVOUS_NAME_KEYS_H_
#define HVD_RENDEZVOUS_NAME_KEYS_H_

#include <optional>
#include <string>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"

namespace hvd {

inline constexpr char kNameKeyPrefix[] = "name of host ";

inline std::string NameKey(int host) { return absl::StrCat(kNameKeyPrefix, host); }

inline std::optional<int> HostOfNameKey(absl::string_view key) {
  int host = -1;
  if (!absl::ConsumePrefix(&key, kNameKeyPrefix) || !absl::SimpleAtoi(key, &host) || host < 0) {
    return std::nullopt;
  }
  return host;
}

// Follows the word "host" where the name is not known.
inline std::string NameByNumber(int host) { return absl::StrCat("number ", host); }

}  // namespace hvd

#endif  // HVD_RENDEZVOUS_NAME_KEYS_H_
