#include "rendezvous/credentials.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "platform/settings.h"
#include "platform/status_macros.h"

namespace hvd {
namespace {

constexpr char kCertificateStart[] = "-----BEGIN CERTIFICATE-----";

}  // namespace

Credentials::Credentials(const std::string& pem) {
  const size_t first = std::min(pem.find(kCertificateStart), pem.size());
  const size_t last = std::min(pem.rfind(kCertificateStart), pem.size());
  key = pem.substr(0, first);
  certificate = pem.substr(first, last - first);
  authority = pem.substr(last);
}

absl::StatusOr<std::string> ReadCredentials(const std::string& role) {
  const std::string path = absl::StrCat(Setting("HVD_CERTIFICATES", "/etc/hvd"), "/", role, ".pem");
  HVD_ASSIGN_OR_RETURN(std::string pem, ReadFile(path));
  const Credentials parts(pem);
  if (!absl::StrContains(parts.key, "PRIVATE KEY") || parts.certificate.empty()) {
    return absl::InvalidArgumentError(
        path + " must hold a key and two certificates, as `hvdctl certificates` writes them");
  }
  return pem;
}

}  // namespace hvd
