#include "platform/crypto.h"

#include <openssl/crypto.h>
#include <openssl/hmac.h>
#include <openssl/rand.h>
#include <openssl/sha.h>

#include <cstdlib>

#include "absl/strings/escaping.h"

namespace hvd {

std::string RandomHex(int bytes) {
  std::string raw(bytes, '\0');
  if (RAND_bytes(reinterpret_cast<unsigned char*>(raw.data()), bytes) != 1) std::abort();
  return absl::BytesToHexString(raw);
}

std::string Prove(absl::string_view secret, absl::string_view claim) {
  std::string digest(SHA256_DIGEST_LENGTH, '\0');
  if (!HMAC(EVP_sha256(), secret.empty() ? "" : secret.data(), static_cast<int>(secret.size()),
            reinterpret_cast<const unsigned char*>(claim.data()), claim.size(),
            reinterpret_cast<unsigned char*>(digest.data()), nullptr)) {
    std::abort();
  }
  return absl::BytesToHexString(digest);
}

bool IsProof(absl::string_view proof, absl::string_view secret, absl::string_view claim) {
  const std::string expected = Prove(secret, claim);
  return proof.size() == expected.size() &&
         CRYPTO_memcmp(proof.data(), expected.data(), expected.size()) == 0;
}

}  // namespace hvd
