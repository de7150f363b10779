#ifndef HVD_PLATFORM_RESOLVER_H_
#define HVD_PLATFORM_RESOLVER_H_

#include <cstdlib>

namespace hvd {

// Makes gRPC look names up as other programs do. Its own resolver ignores nsswitch.conf, and waits
// for a dead name server even if /etc/hosts has the name. Call it before any thread starts.
inline void UseSystemResolver() { setenv("GRPC_DNS_RESOLVER", "native", /*overwrite=*/0); }

}  // namespace hvd

#endif  // HVD_PLATFORM_RESOLVER_H_
