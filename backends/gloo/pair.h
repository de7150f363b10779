// Gloo's TCP pair, made safe to use in a process that must outlive its connections.
#ifndef HVD_BACKENDS_GLOO_PAIR_H_
#define HVD_BACKENDS_GLOO_PAIR_H_

#include <gloo/transport/context.h>
#include <gloo/transport/device.h>

#include <memory>
#include <vector>

namespace hvd {

// Each pair has a Gloo context to itself, in which the peer has this rank. So no memory grows with
// the job, and no pair waits for a lock that another holds while it closes.
inline constexpr int kPeer = 1;

// The pair listens at once, and has no timeout. `device` is a TCP device. Throws as Gloo does.
std::shared_ptr<gloo::transport::Context> MakeContextWithPair(
    const std::shared_ptr<gloo::transport::Device>& device);

// The socket of the pair that MakeContextWithPair() has made, or -1 once it is closed.
int SocketOf(gloo::transport::Context& context);

// Whether the pair at `own` opens the connection to the pair at `peer`, and does not accept it.
bool OpensConnection(const std::vector<char>& own, const std::vector<char>& peer);

}  // namespace hvd

#endif  // HVD_BACKENDS_GLOO_PAIR_H_
