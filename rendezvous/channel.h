#ifndef HVD_RENDEZVOUS_CHANNEL_H_
#define HVD_RENDEZVOUS_CHANNEL_H_

#include <grpcpp/grpcpp.h>

#include <memory>
#include <string>

#include "rendezvous/credentials.h"
#include "rendezvous/wire.h"

namespace hvd::rendezvous {

// If `pem` is given, the channel uses mutual TLS.
inline std::shared_ptr<grpc::Channel> OpenChannel(const std::string& target,
                                                  const std::string& pem) {
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_SERVICE_CONFIG_DISABLE_RESOLUTION, 1);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  // The rendezvous may start after its clients.
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 250);
  // No limit but Protocol Buffers' own 2 GiB: a generation lists up to kMaxRanks hosts.
  arguments.SetMaxReceiveMessageSize(-1);
  std::shared_ptr<grpc::ChannelCredentials> security = grpc::InsecureChannelCredentials();
  if (!pem.empty()) {
    const Credentials own(pem);
    security = grpc::SslCredentials({own.authority, own.key, own.certificate});
    arguments.SetSslTargetNameOverride(kRendezvousRole);
  }
  return grpc::CreateCustomChannel("dns:///" + target, security, arguments);
}

}  // namespace hvd::rendezvous

#endif  // HVD_RENDEZVOUS_CHANNEL_H_
