// How a rank asks for encryption. Its library, its agent and the rendezvous all read the variable.
#ifndef HVD_PROTO_ENCRYPTION_H_
#define HVD_PROTO_ENCRYPTION_H_

#include <cstdint>
#include <map>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"

namespace hvd {

inline constexpr char kEncryptVariable[] = "HVD_ENCRYPT";

// Reads the variable's value as the agent reads every switch. The agent refuses one that is no
// switch.
inline bool AsksForEncryption(absl::string_view value) {
  value = absl::StripAsciiWhitespace(value);
  if (int64_t number = 0; absl::SimpleAtoi(value, &number)) return number > 0;
  bool on = false;
  return absl::SimpleAtob(value, &on) && on;
}

inline bool AsksForEncryption(const std::map<std::string, std::string>& variables) {
  const auto found = variables.find(kEncryptVariable);
  return found != variables.end() && AsksForEncryption(found->second);
}

// The message for two ranks, of which the first asks for encryption and the second does not.
inline std::string EncryptionComplaint(const std::string& asking, const std::string& other) {
  return asking + " has HVD_ENCRYPT=1, but " + other +
         " does not; ask for encryption on all ranks, or on none";
}

}  // namespace hvd

#endif  // HVD_PROTO_ENCRYPTION_H_
