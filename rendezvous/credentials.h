// The certificates of a standing cluster. Each role has one PEM file: its key, its certificate, and
// last the certificate of the cluster's authority.
#ifndef HVD_RENDEZVOUS_CREDENTIALS_H_
#define HVD_RENDEZVOUS_CREDENTIALS_H_

#include <string>

#include "absl/status/statusor.h"

namespace hvd {

// A role is its certificate's name, so the rendezvous may be reached under any address.
inline constexpr char kRendezvousRole[] = "rendezvous";
inline constexpr char kNodeRole[] = "node";  // Registers hosts, and speaks for their users.
inline constexpr char kUserRole[] = "user";  // Lists hosts, and joins jobs whose token it has.

struct Credentials {
  explicit Credentials(const std::string& pem);

  std::string key;
  std::string certificate;
  std::string authority;
};

// The role's file in $HVD_CERTIFICATES, by default /etc/hvd.
absl::StatusOr<std::string> ReadCredentials(const std::string& role);

}  // namespace hvd

#endif  // HVD_RENDEZVOUS_CREDENTIALS_H_
