#include "launcher/ctl/certificates.h"

#include <fcntl.h>
#include <openssl/ec.h>
#include <openssl/pem.h>
#include <openssl/x509v3.h>

#include <filesystem>
#include <map>
#include <memory>

#include "absl/strings/str_cat.h"
#include "launcher/system/child.h"
#include "platform/crypto.h"
#include "platform/status_macros.h"
#include "rendezvous/credentials.h"

namespace hvd::ctl {
namespace {

constexpr int kValidDays = 3650;

struct Holder {
  std::unique_ptr<EVP_PKEY, decltype(&EVP_PKEY_free)> key{EVP_EC_gen("P-256"), EVP_PKEY_free};
  std::unique_ptr<X509, decltype(&X509_free)> certificate{X509_new(), X509_free};
};

// `issuer` may be `holder`.
bool Certify(const Holder& holder, const Holder& issuer, int serial, const std::string& name,
             const std::map<int, std::string>& extensions) {
  X509* certificate = holder.certificate.get();
  X509_set_version(certificate, X509_VERSION_3);
  ASN1_INTEGER_set(X509_get_serialNumber(certificate), serial);
  // From yesterday, for hosts whose clocks are behind.
  X509_time_adj_ex(X509_getm_notBefore(certificate), -1, 0, nullptr);
  X509_time_adj_ex(X509_getm_notAfter(certificate), kValidDays, 0, nullptr);
  X509_NAME_add_entry_by_txt(X509_get_subject_name(certificate), "CN", MBSTRING_ASC,
                             reinterpret_cast<const unsigned char*>(name.c_str()), -1, -1, 0);
  X509_set_issuer_name(certificate, X509_get_subject_name(issuer.certificate.get()));
  bool made = X509_set_pubkey(certificate, holder.key.get()) == 1;
  X509V3_CTX context{};
  X509V3_set_ctx(&context, issuer.certificate.get(), certificate, nullptr, nullptr, 0);
  for (const auto& [nid, value] : extensions) {
    X509_EXTENSION* extension = X509V3_EXT_conf_nid(nullptr, &context, nid, value.c_str());
    made = made && extension != nullptr && X509_add_ext(certificate, extension, -1) == 1;
    X509_EXTENSION_free(extension);
  }
  return made && X509_sign(certificate, issuer.key.get(), EVP_sha256()) > 0;
}

absl::Status Write(const std::string& path, const Holder& holder, const Holder& authority) {
  const Fd file(open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
  const std::unique_ptr<BIO, decltype(&BIO_free)> out(BIO_new_fd(file.get(), BIO_NOCLOSE),
                                                      BIO_free);
  const bool written = file.valid() &&
                       PEM_write_bio_PrivateKey(out.get(), holder.key.get(), nullptr, nullptr, 0,
                                                nullptr, nullptr) &&
                       PEM_write_bio_X509(out.get(), holder.certificate.get()) &&
                       PEM_write_bio_X509(out.get(), authority.certificate.get());
  return written ? absl::OkStatus() : SystemError("can't write " + path);
}

}  // namespace

absl::Status WriteCertificates(const std::string& folder) {
  const std::map<std::string, std::string> usages = {
      {kRendezvousRole, "serverAuth"}, {kNodeRole, "clientAuth"}, {kUserRole, "clientAuth"}};
  const auto path_of = [&](const std::string& role) {
    return absl::StrCat(folder, "/", role, ".pem");
  };
  std::error_code ignored;
  std::filesystem::create_directories(folder, ignored);
  for (const auto& [role, usage] : usages) {
    if (std::filesystem::exists(path_of(role), ignored)) {
      return absl::AlreadyExistsError(path_of(role) + " exists; choose another folder");
    }
  }
  const absl::Status failed = absl::InternalError("OpenSSL could not make a certificate");
  const Holder authority;
  int serial = 1;
  if (!Certify(authority, authority, serial, "hvd cluster " + RandomHex(4),
               {{NID_basic_constraints, "critical,CA:TRUE"},
                {NID_key_usage, "critical,keyCertSign"},
                {NID_subject_key_identifier, "hash"}})) {
    return failed;
  }
  for (const auto& [role, usage] : usages) {
    const Holder holder;
    if (!Certify(holder, authority, ++serial, role,
                 {{NID_basic_constraints, "critical,CA:FALSE"},
                  {NID_authority_key_identifier, "keyid"},
                  {NID_ext_key_usage, usage},
                  {NID_subject_alt_name, "DNS:" + role}})) {
      return failed;
    }
    HVD_RETURN_IF_ERROR(Write(path_of(role), holder, authority));
  }
  return absl::OkStatus();
}

}  // namespace hvd::ctl
