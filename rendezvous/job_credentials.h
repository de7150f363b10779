// gRPC's TLS takes no pre-shared key. So each side of an encrypted job makes the same key and the
// same self-signed certificate from the job's token, shows it, and trusts no other.
#ifndef HVD_RENDEZVOUS_JOB_CREDENTIALS_H_
#define HVD_RENDEZVOUS_JOB_CREDENTIALS_H_

#include <string>

#include "absl/status/statusor.h"

namespace hvd {

// In the form that credentials.h describes, with the role of the rendezvous.
absl::StatusOr<std::string> JobCredentials(const std::string& token);

}  // namespace hvd

#endif  // HVD_RENDEZVOUS_JOB_CREDENTIALS_H_
