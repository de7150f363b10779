#include "launcher/supervisor/torch_store.h"

#include <fcntl.h>

#include "absl/strings/match.h"
#include "launcher/system/child.h"
#include "launcher/system/frames.h"
#include "launcher/system/python.h"
#include "platform/routes.h"
#include "platform/status_macros.h"

namespace hvd::launcher {
namespace {

// Not a module of ours, since the ranks' Python need not have hvd. A scheduler signals all of a
// job's processes, and ranks may still need the store to wind down.
constexpr char kStoreProgram[] = R"(import signal as s, sys, warnings
for number in (s.SIGHUP, s.SIGINT, s.SIGTERM, s.SIGUSR1, s.SIGUSR2): s.signal(number, s.SIG_IGN)
warnings.simplefilter("ignore")
from torch import __version__ as version
from torch.distributed import TCPStore
host, port, fd = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
# The default server of these versions can't take over a socket.
more = {"use_libuv": False} if version >= "2.4" and version < "2.9" else {}
store = TCPStore(host, port, None, True, wait_for_workers=False, master_listen_fd=fd, **more)
while True: s.pause())";

}  // namespace

absl::StatusOr<int> TorchStore::Listen(const std::string& address) {
  const char* anywhere = absl::StrContains(address, ':') ? "::" : "0.0.0.0";
  // Otherwise on all interfaces, since a program may put another name of the host in MASTER_ADDR.
  const bool is_confined = IsLoopbackName(address) || !site_.own_address.empty();
  address_ = is_confined ? address : "127.0.0.1";
  HVD_ASSIGN_OR_RETURN(listener_, ListenTcp(is_confined ? address : anywhere));
  watch_.emplace(loop_, listener_.socket.get(), [this] {
    if (const absl::Status started = StartServer(); !started.ok()) Complain(started.message());
    watch_.reset();
    listener_.socket.Close();
  });
  return listener_.port;
}

absl::Status TorchStore::StartServer() {
  const std::string& program = site_.setup.command(0);
  const bool is_python = absl::StartsWith(program.substr(program.rfind('/') + 1), "python");
  const int fd = listener_.socket.get();
  fcntl(fd, F_SETFL, 0);
  HVD_ASSIGN_OR_RETURN(const Fd log, outputs_.Open(kAgentWorker, wire::Event::Output::STDERR));
  HVD_ASSIGN_OR_RETURN(
      pid_, Spawn({.words = {is_python ? program : OwnPython(), "-c", kStoreProgram, address_,
                             absl::StrCat(listener_.port), absl::StrCat(fd)},
                   .environment = site_.environment,
                   .stdio = {-1, log.get(), log.get()},
                   .inherited_fd = fd}));
  return absl::OkStatus();
}

// The job goes on, since whatever connected may have been no rank.
void TorchStore::OnExit(int wait_status) {
  pid_ = 0;
  Complain("its server " + DescribeExit(wait_status));
}

void TorchStore::Close() {
  watch_.reset();
  if (pid_ != 0) kill(std::exchange(pid_, 0), SIGKILL);
}

void TorchStore::Complain(absl::string_view what) const {
  outputs_.Say(kAgentWorker,
               absl::StrCat("hvdrun: there is no store for PyTorch: ", what,
                            ". To have rank 0 serve it, set MASTER_PORT to a free port."));
}

}  // namespace hvd::launcher
