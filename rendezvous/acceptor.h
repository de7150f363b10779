// Gives a gRPC server connections that were accepted elsewhere.
#ifndef HVD_RENDEZVOUS_ACCEPTOR_H_
#define HVD_RENDEZVOUS_ACCEPTOR_H_

#include <fcntl.h>
#include <grpcpp/grpcpp.h>

#include <memory>
#include <string>

#include "platform/fd.h"
#include "rendezvous/credentials.h"

namespace hvd::rendezvous {

using Acceptor = grpc::experimental::ExternalConnectionAcceptor;

// Shows the certificate in `pem`, and demands one of the same authority.
inline std::shared_ptr<grpc::ServerCredentials> MutualTls(const std::string& pem) {
  const Credentials own(pem);
  grpc::SslServerCredentialsOptions tls(GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  tls.pem_root_certs = own.authority;
  tls.pem_key_cert_pairs = {{own.key, own.certificate}};
  return grpc::SslServerCredentials(tls);
}

inline std::unique_ptr<Acceptor> AddAcceptor(grpc::ServerBuilder& builder,
                                             std::shared_ptr<grpc::ServerCredentials> security) {
  return builder.experimental().AddExternalConnectionAcceptor(
      grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD, std::move(security));
}

// `socket` must be non-blocking. gRPC gets a descriptor of its own.
inline void HandOver(const Fd& listener, const Fd& socket, Acceptor& acceptor) {
  Acceptor::NewConnectionParameters connection;
  connection.listener_fd = listener.get();
  connection.fd = fcntl(socket.get(), F_DUPFD_CLOEXEC, 0);
  if (connection.fd >= 0) acceptor.HandleNewConnection(&connection);
}

}  // namespace hvd::rendezvous

#endif  // HVD_RENDEZVOUS_ACCEPTOR_H_
