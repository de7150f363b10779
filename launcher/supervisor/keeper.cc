#include "launcher/supervisor/keeper.h"

#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <filesystem>

#include "absl/strings/str_split.h"
#include "launcher/supervisor/mps.h"
#include "launcher/supervisor/supervisor.h"
#include "launcher/system/child.h"
#include "launcher/system/environment.h"
#include "launcher/system/frames.h"
#include "platform/routes.h"
#include "platform/status_macros.h"
#include "platform/tcp.h"

namespace hvd::launcher {
namespace {

// No bytes are lost here, since hvdrun sends nothing after the first order until the host is ready.
std::optional<wire::Order> ReadFirstOrder() {
  const Fd input(dup(STDIN_FILENO));
  std::string stream;
  while (ReadSome(input, stream)) {
    wire::Order order;
    if (const auto message = Unframe(stream); message && order.ParseFromString(*message)) {
      return order;
    }
  }
  return std::nullopt;
}

// On an error, `kind` says which step has failed.
absl::StatusOr<Site> Prepare(const wire::Order::Setup& setup, Mps& mps, Failure::Kind& kind) {
  Site site{.setup = setup, .environment = OwnEnvironment()};
  // The first word is the address from which ssh came.
  const std::string caller(
      *absl::StrSplit(Lookup(site.environment, "SSH_CONNECTION"), ' ').begin());
  for (const std::string& entry : setup.environment()) Assign(site.environment, entry);
  site.environment.erase("HOROVOD_SECRET_KEY");
  // An hvdrun that a rank has started must not pass on what was meant for that rank.
  for (const char* name :
       {"HOROVOD_ELASTIC", "HVD_AWAITS_STATE", "HVD_LOCAL_RANK", "HVD_RANKS_NEEDED", "HVD_SPARE"}) {
    site.environment.erase(name);
  }
  if (setup.elastic()) site.environment["HOROVOD_ELASTIC"] = "1";
  kind = Failure::Kind::kNoFolder;
  if (chdir(setup.directory().c_str()) != 0) {
    if (errno != ENOENT) return SystemError("can't enter the folder " + setup.directory());
    std::error_code ignored;
    site.environment["PWD"] = std::filesystem::current_path(ignored);
    site.note = absl::StrCat("host ", setup.host(), " has no folder ", setup.directory(),
                             ", so its ranks start in ", site.environment["PWD"]);
  }
  kind = Failure::Kind::kNoInterface;
  if (!setup.interfaces().empty()) {
    HVD_ASSIGN_OR_RETURN(site.own_address, AddressOfInterface(setup.interfaces()));
  }
  kind = Failure::Kind::kNoRouteToLauncher;
  if (setup.port() != 0) {
    const absl::StatusOr<std::string> route =
        FindRoute({setup.addresses().begin(), setup.addresses().end()}, setup.port(), caller);
    if (!route.ok()) {
      return absl::UnavailableError(absl::StrCat(
          "it can't reach hvdrun on port ", setup.port(), " (", route.status().message(),
          "). Check the firewall, or name another network with --network-interface"));
    }
    site.route = *route;
  }
  kind = Failure::Kind::kSupervisorFailed;
  if (setup.mps()) HVD_RETURN_IF_ERROR(mps.Start(site.environment));
  return site;
}

// Returns the supervisor's wait status.
int PassSignalsOn(const Fd& signals, pid_t supervisor) {
  while (true) {
    int status = 0;
    while (true) {
      const pid_t pid = waitpid(-1, &status, WNOHANG);
      if (pid == supervisor) return status;
      if (pid <= 0) break;
    }
    pollfd pending{.fd = signals.get(), .events = POLLIN};
    poll(&pending, 1, -1);
    if (const int number = NextSignal(signals); number != SIGCHLD) kill(supervisor, number);
  }
}

int Refuse(Failure::Kind kind, const absl::Status& reason) {
  SendEvent(FatalEvent(kind, reason.message()));
  return 1;
}

}  // namespace

int KeepHost() {
  WriteAll(STDOUT_FILENO, absl::StrCat(kGreeting, Release(), "\n"));
  const std::optional<wire::Order> order = ReadFirstOrder();
  if (!order) return 1;
  signal(SIGHUP, SIG_DFL);
  const Fd signals = CatchSignals();
  AdoptOrphans();
  Mps mps;
  Failure::Kind kind = Failure::Kind::kSupervisorFailed;
  const absl::StatusOr<Site> site = Prepare(order->setup(), mps, kind);
  const pid_t keeper = getpid();
  const pid_t supervisor = site.ok() ? fork() : -1;
  int exit_code = 0;
  if (supervisor < 0) {
    exit_code = Refuse(kind, site.ok() ? SystemError("can't start its supervisor") : site.status());
  } else if (supervisor == 0) {
    // A signal to the keeper's process group must not kill the supervisor too.
    LeaveTerminalAndGroup();
    prctl(PR_SET_PDEATHSIG, SIGHUP);
    AdoptOrphans();
    Supervise(*site);
    KillDescendants();
    if (getppid() == keeper) return 0;
  } else if (const int status = PassSignalsOn(signals, supervisor); status != 0) {
    exit_code = Refuse(kind, absl::AbortedError("its supervisor " + DescribeExit(status)));
  }
  mps.Quit();
  KillDescendants();
  mps.RemoveFolder();
  return exit_code;
}

}  // namespace hvd::launcher
