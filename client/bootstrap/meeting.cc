#include "client/bootstrap/meeting.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <thread>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "client/bootstrap/agent_program.h"
#include "client/bootstrap/node_link.h"
#include "client/bootstrap/patience.h"
#include "platform/local_socket.h"
#include "platform/routes.h"
#include "platform/settings.h"
#include "platform/status_macros.h"
#include "platform/tcp.h"
#include "proto/encryption.h"

namespace hvd {
namespace {

constexpr char kAddress[] = "HOROVOD_GLOO_RENDEZVOUS_ADDR";
constexpr char kPort[] = "HOROVOD_GLOO_RENDEZVOUS_PORT";
// Below Kubernetes's node ports and the kernel's own choices.
constexpr int kFirstPort = 20000;
constexpr int kPortCount = 9000;
constexpr auto kRetryPeriod = std::chrono::milliseconds(100);
// As many as 128 bits take in hexadecimal. A recorded handshake lets anybody test guesses.
constexpr size_t kFewestSecretCharacters = 32;

absl::StatusOr<std::string> NameJob(const Launch& launch) {
  if (launch.size == 1) return NameAfterProcess("lone", getpid());
  if (std::string job = Setting("HVD_JOB_ID", launch.job); !job.empty()) return job;
  if (!Setting(kAddress).empty() && !Setting(kPort).empty()) {
    return absl::StrCat("at.", Setting(kAddress), ":", Setting(kPort));
  }
  if (launch.one_machine) return NameAfterProcess("siblings", getppid());
  return absl::InvalidArgumentError(absl::StrCat("the launcher does not say where ranks meet: set ",
                                                 kAddress, " to the host of rank 0 and ", kPort,
                                                 " to a free port there, for all ranks"));
}

int PortOf(const std::string& job) {
  uint32_t hash = 0;
  for (const char letter : job) hash = hash * 131 + static_cast<uint8_t>(letter);
  return kFirstPort + static_cast<int>(hash % kPortCount);
}

// Reads ~/.hvd/key, and makes it if need be. link() lets only one draft win, so hosts that share
// the home folder get the same key even if they all make one at once.
absl::StatusOr<std::string> ReadUserKey() {
  if (Setting("HOME").empty()) return absl::NotFoundError("HOME is not set");
  const std::string folder = Setting("HOME") + "/.hvd";
  const std::string path = folder + "/key";
  if (access(path.c_str(), F_OK) != 0) {
    mkdir(folder.c_str(), 0700);
    std::string draft = path + ".XXXXXX";
    Fd file(mkostemp(draft.data(), O_CLOEXEC));
    const std::string key = DrawSecret();
    const bool made = file.valid() && write(file.get(), key.data(), key.size()) == key.size() &&
                      fsync(file.get()) == 0 &&
                      (link(draft.c_str(), path.c_str()) == 0 || errno == EEXIST);
    const absl::Status failure = SystemError("can't make " + path);
    unlink(draft.c_str());
    if (!made) return failure;
  }
  HVD_ASSIGN_OR_RETURN(std::string key, ReadFile(path));
  absl::StripAsciiWhitespace(&key);
  struct stat info {};
  if (key.empty() || stat(path.c_str(), &info) != 0 || (info.st_mode & 077) != 0) {
    return absl::PermissionDeniedError(path + " is empty, or open to other users (chmod 600)");
  }
  return key;
}

// A job's id is no secret, so the part of `secret` that repeats it does not count.
absl::Status CheckSecrecy(const std::string& secret, const char* source, const std::string& job) {
  if (absl::StrReplaceAll(secret, {{job, ""}}).size() >= kFewestSecretCharacters) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(absl::StrCat(
      "with HVD_ENCRYPT=1, ", source, " must hold at least ", kFewestSecretCharacters,
      " random characters, apart from the job's id; set HVD_JOB_TOKEN for all ranks to the output "
      "of one `openssl rand -hex 32`"));
}

absl::Status ChooseToken(bool encrypts, Hello& hello) {
  if (!hello.token.empty()) {
    return encrypts ? CheckSecrecy(hello.token, "HVD_JOB_TOKEN", hello.job) : absl::OkStatus();
  }
  const absl::StatusOr<std::string> key = ReadUserKey();
  if (!key.ok()) {
    return absl::InvalidArgumentError(absl::StrCat(
        key.status().message(), "; mend that, or set HVD_JOB_TOKEN to one secret for all ranks"));
  }
  if (encrypts) HVD_RETURN_IF_ERROR(CheckSecrecy(*key, "~/.hvd/key", hello.job));
  hello.token = absl::StrCat(*key, " ", hello.job);
  return absl::OkStatus();
}

// The first rank to bind the socket's name starts the machine's rendezvous. That rank connects
// before it does, since a rendezvous with no caller exits.
absl::StatusOr<Fd> CallOrStartRendezvous(const Hello& hello, const std::string& address) {
  const std::string name = AgentSocketName(hello.job, "/rendezvous");
  const absl::StatusOr<Fd> office = ListenLocal(name);
  if (!office.ok() && !absl::IsAlreadyExists(office.status())) return office.status();
  absl::StatusOr<Fd> call = ConnectLocal(name, /*blocking=*/false);
  if (!office.ok()) return std::move(call).value_or(Fd());
  const absl::Status started = StartRendezvous(
      *office,
      {"HVD_JOB_ID=" + hello.job, "HVD_JOB_TOKEN=" + hello.token,
       absl::StrCat(kAddress, "=", address), absl::StrCat(kPort, "=", hello.rendezvous_port),
       "HVD_SILENCE_TIMEOUT_SECONDS=" + Setting("HVD_SILENCE_TIMEOUT_SECONDS")});
  if (started.ok()) return call;
  return absl::UnavailableError(absl::StrCat(started.message(), "; if port ", hello.rendezvous_port,
                                             " is taken, set ", kPort, " for all ranks"));
}

// One that answers will outlast this process. That of an earlier program may be about to exit.
bool IsAnswered(const Fd& call) {
  return call.valid() && WaitReadable(call, kRetryPeriod.count()) && ReceivePacket(call).ok();
}

// The address at which the rendezvous answers.
absl::StatusOr<std::string> Reach(const std::vector<std::string>& names, int port) {
  std::vector<std::string> addresses;
  for (const std::string& name : names) {
    std::vector<std::string> found = AddressesOf(name);
    // Many machines resolve their own name to loopback. The agent listens on the address from which
    // it reaches the rendezvous, and other hosts could not connect there.
    if (!found.empty() && IsLoopbackName(found[0]) && !IsLoopbackName(name)) {
      for (std::string& address : OutwardAddresses()) found.push_back(std::move(address));
      std::stable_partition(found.begin(), found.end(), std::not_fn(IsLoopbackName));
      found.resize(1);
    }
    addresses.insert(addresses.end(), found.begin(), found.end());
  }
  if (addresses.empty()) return absl::NotFoundError("the name does not resolve");
  return FindRoute(addresses, port, "");
}

}  // namespace

absl::Status ArrangeMeeting(const Launch& launch, const std::function<bool()>& interrupted,
                            Hello& hello) {
  HVD_ASSIGN_OR_RETURN(hello.job, NameJob(launch));
  const bool encrypts = AsksForEncryption(Setting(kEncryptVariable));
  // mpirun has passed its token round in clear.
  hello.token = Setting("HVD_JOB_TOKEN", encrypts ? "" : launch.token);
  const bool directed = !Setting(kAddress).empty();
  const bool one_agent = launch.size == 1 || (launch.one_machine && !directed);
  std::vector<std::string> names =
      directed ? std::vector{Setting(kAddress)} : launch.meeting_places;
  hello.rendezvous_port = PortOf(hello.job);
  if (!one_agent && !Setting(kPort).empty()) {
    HVD_ASSIGN_OR_RETURN(hello.rendezvous_port, NumberSetting(kPort, 1, UINT16_MAX));
  }
  if (!directed && launch.size > 1) {
    const absl::StatusOr<Ticket> ticket = AskNodeForTicket({hello.job, hello.token, !one_agent});
    if (!ticket.ok() && !absl::IsNotFound(ticket.status())) return ticket.status();
    if (ticket.ok()) {
      hello.job = ticket->job;
      hello.token = ticket->token;
      hello.credentials = ticket->credentials;
    }
    if (!hello.credentials.empty()) {
      names = {ticket->rendezvous_host};
      hello.rendezvous_port = ticket->rendezvous_port;
    }
  }
  if (one_agent) {
    hello.rendezvous_port = 0;
    return absl::OkStatus();
  }
  const std::string advice = absl::StrCat(
      "Set ", kAddress, " for all ranks to a host that has a rank, and that all hosts can reach.");
  if (names.empty()) return absl::InvalidArgumentError("the launcher names no host. " + advice);
  HVD_RETURN_IF_ERROR(ChooseToken(encrypts, hello));
  Patience patience(interrupted);
  for (;; std::this_thread::sleep_for(kRetryPeriod)) {
    // Decided afresh each time, because a new pod's name takes a moment to resolve.
    const bool serves = launch.rank_zero_serves && !directed
                            ? launch.rank == 0
                            : std::ranges::all_of(names, IsThisMachine);
    bool is_up = true;
    if (serves && hello.credentials.empty()) {
      const std::string address = IsLoopbackName(names[0]) ? names[0] : "::";
      HVD_ASSIGN_OR_RETURN(const Fd call, CallOrStartRendezvous(hello, address));
      is_up = IsAnswered(call);
    }
    const absl::StatusOr<std::string> route =
        is_up ? Reach(names, hello.rendezvous_port) : absl::UnavailableError("it does not answer");
    hello.rendezvous_host = route.value_or("");
    if (route.ok()) return absl::OkStatus();
    HVD_RETURN_IF_ERROR(
        patience.Check(absl::StrCat("the rendezvous on ", absl::StrJoin(names, " or "), ", port ",
                                    hello.rendezvous_port, " (", route.status().message(), ")"),
                       advice));
  }
}

}  // namespace hvd
