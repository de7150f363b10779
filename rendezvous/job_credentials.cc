#include "rendezvous/job_credentials.h"

#include <openssl/pem.h>
#include <openssl/x509v3.h>

#include <memory>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "platform/crypto.h"
#include "rendezvous/credentials.h"

namespace hvd {
namespace {

// Nothing in it may depend on the host or its clock. Ed25519's signatures are deterministic.
bool SelfSign(X509* certificate, EVP_PKEY* key) {
  const std::unique_ptr<X509_EXTENSION, decltype(&X509_EXTENSION_free)> name(
      X509V3_EXT_conf_nid(nullptr, nullptr, NID_subject_alt_name,
                          absl::StrCat("DNS:", kRendezvousRole).c_str()),
      X509_EXTENSION_free);
  return name && X509_set_version(certificate, X509_VERSION_3) &&
         ASN1_INTEGER_set(X509_get_serialNumber(certificate), 1) &&
         ASN1_TIME_set_string_X509(X509_getm_notBefore(certificate), "19700101000000Z") &&
         ASN1_TIME_set_string_X509(X509_getm_notAfter(certificate), "99991231235959Z") &&
         X509_NAME_add_entry_by_txt(X509_get_subject_name(certificate), "CN", MBSTRING_ASC,
                                    reinterpret_cast<const unsigned char*>("hvd job"), -1, -1, 0) &&
         X509_set_issuer_name(certificate, X509_get_subject_name(certificate)) &&
         X509_set_pubkey(certificate, key) && X509_add_ext(certificate, name.get(), -1) &&
         X509_sign(certificate, key, nullptr) > 0;
}

}  // namespace

absl::StatusOr<std::string> JobCredentials(const std::string& token) {
  if (token.empty())
    return absl::InvalidArgumentError("encryption needs a token that is not empty");
  const std::string seed = absl::HexStringToBytes(Prove(token, "the key of the job's certificate"));
  const std::unique_ptr<EVP_PKEY, decltype(&EVP_PKEY_free)> key(
      EVP_PKEY_new_raw_private_key(EVP_PKEY_ED25519, nullptr,
                                   reinterpret_cast<const unsigned char*>(seed.data()),
                                   seed.size()),
      EVP_PKEY_free);
  const std::unique_ptr<X509, decltype(&X509_free)> certificate(X509_new(), X509_free);
  const std::unique_ptr<BIO, decltype(&BIO_free)> pem(BIO_new(BIO_s_mem()), BIO_free);
  // The certificate comes twice, since it is its own authority.
  const bool made =
      key && certificate && pem && SelfSign(certificate.get(), key.get()) &&
      PEM_write_bio_PrivateKey(pem.get(), key.get(), nullptr, nullptr, 0, nullptr, nullptr) &&
      PEM_write_bio_X509(pem.get(), certificate.get()) &&
      PEM_write_bio_X509(pem.get(), certificate.get());
  if (!made) return absl::InternalError("OpenSSL could not make the job's Ed25519 certificate");
  char* text = nullptr;
  const size_t length = BIO_get_mem_data(pem.get(), &text);
  return std::string(text, length);
}

}  // namespace hvd
