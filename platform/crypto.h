// Makes secrets, and proves knowledge of a secret without sending it.
#ifndef HVD_PLATFORM_CRYPTO_H_
#define HVD_PLATFORM_CRYPTO_H_

#include <string>

#include "absl/strings/string_view.h"

namespace hvd {

// `bytes` unpredictable bytes, in hexadecimal.
std::string RandomHex(int bytes);

// HMAC-SHA256 of `claim` under `secret`, as 64 hexadecimal digits.
std::string Prove(absl::string_view secret, absl::string_view claim);

// Whether `proof` equals Prove(secret, claim). Compares in constant time.
bool IsProof(absl::string_view proof, absl::string_view secret, absl::string_view claim);

}  // namespace hvd

#endif  // HVD_PLATFORM_CRYPTO_H_
