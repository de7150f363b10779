#include "daemon/tree/probes.h"

#include <sys/socket.h>

#include "platform/tcp.h"
#include "rendezvous/tree_shape.h"

namespace hvd {

Probes::Probes(EventLoop& loop, const Generation& generation, int host) {
  for (const int other : ProbedHosts(host, static_cast<int>(generation.hosts.size()))) {
    const Host& peer = generation.hosts[other];
    Probe& probe = probes_.emplace_back();
    probe.peer = peer.name;
    absl::StatusOr<Fd> socket = ConnectTcp(peer.address, peer.port);
    if (!socket.ok()) continue;
    probe.socket = *std::move(socket);
    probe.watch.emplace(loop, probe.socket.get(), [&probe] {
      int error = 0;
      socklen_t size = sizeof(error);
      probe.connected =
          getsockopt(probe.socket.get(), SOL_SOCKET, SO_ERROR, &error, &size) == 0 && error == 0;
      probe.watch.reset();
      probe.socket.Close();
    });
    probe.watch->WantWritable(true);
  }
}

void Probes::Testify(Symptoms& symptoms) const {
  for (const Probe& probe : probes_) {
    symptoms.NoteConnection({.peer = probe.peer, .opened_here = true, .works = probe.connected},
                            /*tick=*/0);
  }
}

}  // namespace hvd
