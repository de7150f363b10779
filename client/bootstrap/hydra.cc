#include "client/bootstrap/hydra.h"

#include <sys/socket.h>

#include <climits>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "platform/settings.h"

namespace hvd {
namespace {

int PmiSocket() { return NumberSetting("PMI_FD", 0, INT_MAX).value_or(-1); }

// One line of PMI version 1 each way. The socket is shared with MPI, if the program uses that too.
std::string Converse(const std::string& command) {
  const int socket = PmiSocket();
  const std::string line = command + "\n";
  std::string answer;
  if (send(socket, line.data(), line.size(), MSG_NOSIGNAL) < 0) return answer;
  for (char letter = 0; TEMP_FAILURE_RETRY(read(socket, &letter, 1)) == 1 && letter != '\n';) {
    answer += letter;
  }
  return answer;
}

// mpirun kills the job if a rank that has used PMI exits without "cmd=finalize". A program may
// still call MPI_Finalize() from an exit handler, so this must run after all of those. An object
// that is constructed when the library loads is destroyed last.
struct Farewell {
  ~Farewell() {
    if (speaker == getpid() && HydraProxy()) Converse("cmd=finalize");
  }
  pid_t speaker = 0;
} farewell;

}  // namespace

std::optional<pid_t> HydraProxy() {
  ucred peer{};
  socklen_t length = sizeof(peer);
  if (getsockopt(PmiSocket(), SOL_SOCKET, SO_PEERCRED, &peer, &length) != 0) return std::nullopt;
  // The program may have closed PMI_FD, and reused its number for another socket.
  const std::string name = ReadFile(absl::StrCat("/proc/", peer.pid, "/comm")).value_or("");
  return absl::StartsWith(name, "hydra_pmi_proxy") ? std::optional(peer.pid) : std::nullopt;
}

std::optional<std::string> AgreeThroughHydra(const std::string& proposal) {
  if (!HydraProxy()) return std::nullopt;
  farewell.speaker = getpid();
  Converse("cmd=publish_name service=hvd port=" + proposal);  // Only one rank's succeeds.
  const std::pair<std::string, std::string> found =
      absl::StrSplit(Converse("cmd=lookup_name service=hvd"), " port=");
  if (found.second.empty()) return std::nullopt;
  return found.second.substr(0, found.second.find(' '));
}

}  // namespace hvd
