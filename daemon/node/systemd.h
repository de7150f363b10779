// systemd's protocols, as sd_listen_fds(3), sd_notify(3) and sd-daemon(3) give them. libsystemd
// comes only as a shared library, which the wheel can't count on. All of this works without
// systemd.
#ifndef HVD_DAEMON_NODE_SYSTEMD_H_
#define HVD_DAEMON_NODE_SYSTEMD_H_

#include <syslog.h>

#include <functional>

#include "absl/strings/string_view.h"
#include "platform/fd.h"

namespace hvd {

// Not valid unless this process was started by socket activation.
Fd ActivatedSocket();

// One line on standard error, with its priority if that is the journal.
void Journal(int priority, absl::string_view message);

// Blocks SIGTERM and SIGINT, which make the result readable. Call it before any thread starts.
Fd CatchTermination();

// Says that the service is ready, and hands over each connection until `termination` is readable.
// The watchdog is fed from this loop, so it notices if connections are no longer taken.
void AcceptUntilTerminated(const Fd& listener, const Fd& termination, int socket_flags,
                           const std::function<void(Fd)>& on_connection);

}  // namespace hvd

#endif  // HVD_DAEMON_NODE_SYSTEMD_H_
