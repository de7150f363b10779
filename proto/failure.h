// Why a generation, a worker or a job has ended, as a value. It travels unchanged from the place
// that finds it to the ranks and the launcher. Decisions read its fields, and only Describe()
// makes text of it.
#ifndef HVD_PROTO_FAILURE_H_
#define HVD_PROTO_FAILURE_H_

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

namespace hvd {

// A host, or one process on it. Whoever finds a failure fills in what it knows: agents know ranks,
// the launcher knows workers, and the rendezvous adds the worker to a rank.
struct Suspect {
  std::string host;
  int rank = -1;
  int64_t worker = -1;

  bool operator==(const Suspect&) const = default;
  static void Fields(auto& self, auto& visit) { visit(self.host, self.rank, self.worker); }
};

struct Failure {
  // The numbers are part of the RPCs, so new kinds go at the end. failure.cc has each one's text.
  enum class Kind : uint8_t {
    kOther,  // Only `details` is known, as from a caller that sends text alone.
    // One process.
    kRankEnded,
    kRankDisconnected,
    kRankLeft,  // It shut down in good order.
    kRankEndedEarly,
    kRankLeftWhileForming,
    kRankFailed,
    kRankMalformed,
    kRankStopped,
    kWorkerDidNotRejoin,
    kWorkerDidNotStart,
    // The reporter's connection to a host. Either end may be at fault.
    kAgentDied,
    kAgentUnreachable,
    kHostSilent,
    kConnectionBroken,
    // One host.
    kAgentLeft,
    kAgentMalformed,
    kHostError,
    kHostPreempted,
    kHostFailsRepeatedly,
    kLauncherEnded,
    // A host's supervisor.
    kSupervisorFailed,
    kSupervisorLate,
    kWrongVersion,
    kNoFolder,
    kNoInterface,
    kNoRouteToLauncher,
    // The whole job.
    kStalled,
    kJobNotViable,
  };
  static constexpr int kKindCount = 29;
  static constexpr int kUnknownStatus = -1;

  Kind kind = Kind::kOther;
  std::vector<Suspect> suspects;
  std::string details;   // For people, such as a library's own message. No decision reads it.
  std::string reporter;  // The host that found it. Empty for the rendezvous and the launcher.
  int wait_status = kUnknownStatus;  // Of a process that has ended, as from waitpid().
  double amount = 0;                 // The seconds waited, or the number of repeats.

  // Whether the suspect is one process, whose own doing this is.
  bool IsAboutProcess() const;
  // Whether that process is gone, which may be a mere consequence of an earlier failure.
  bool IsEndOfProcess() const;
  bool IsAboutConnection() const;
  bool Blames(int64_t worker) const {
    return IsAboutProcess() && suspects.front().worker == worker;
  }

  bool operator==(const Failure&) const = default;
  bool IsValid() const { return static_cast<int>(kind) < kKindCount; }
  static void Fields(auto& self, auto& visit) {
    visit(self.kind, self.suspects, self.details, self.reporter, self.wait_status, self.amount);
  }
};

inline Failure NotViable(std::string why) {
  return {.kind = Failure::Kind::kJobNotViable, .details = std::move(why)};
}

// What an agent has seen of its connection to another host, in a generation that failed.
struct Connection {
  std::string peer;
  bool opened_here = false;  // Firewalls tell the end that opens from the end that accepts.
  bool works = false;

  bool operator==(const Connection&) const = default;
};

// Such as "rank 2 on host b" or "host b".
std::string Describe(const Suspect& suspect);
// The message for users.
std::string Describe(const Failure& failure);
// Such as "host_silent", for programs that have no access to the enum.
const char* NameOf(Failure::Kind kind);

}  // namespace hvd

#endif  // HVD_PROTO_FAILURE_H_
