#include "proto/failure.h"

#include <array>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "platform/process.h"

namespace hvd {
namespace {

enum class Subject : uint8_t { kOther, kProcess, kEndOfProcess, kConnection };

struct Row {
  Failure::Kind kind;
  const char* name;
  Subject subject;
  const char* text;
};

using enum Failure::Kind;

constexpr std::array<Row, Failure::kKindCount> kRows = {{
    {kOther, "other", Subject::kOther, "{details}"},
    {kRankEnded, "rank_ended", Subject::kEndOfProcess, "{suspect} {exit}"},
    {kRankDisconnected, "rank_disconnected", Subject::kEndOfProcess,
     "{suspect} has closed its connection to the agent"},
    {kRankLeft, "rank_left", Subject::kProcess,
     "Horovod has been shut down, because {suspect} has exited or called shutdown()"},
    {kRankEndedEarly, "rank_ended_early", Subject::kProcess,
     "{suspect} {exit} before the others were done"},
    {kRankLeftWhileForming, "rank_left_while_forming", Subject::kProcess,
     "{suspect} has left while the job was forming"},
    {kRankFailed, "rank_failed", Subject::kProcess, "{suspect} has failed: {details}"},
    {kRankMalformed, "rank_malformed", Subject::kProcess, "{suspect} {details}"},
    {kRankStopped, "rank_stopped", Subject::kOther,
     "the job has stalled: {suspect} has been stopped for {amount} s"},
    {kWorkerDidNotRejoin, "worker_did_not_rejoin", Subject::kOther,
     "{suspect} did not rejoin within the stall shutdown time of {amount} s"},
    {kWorkerDidNotStart, "worker_did_not_start", Subject::kOther,
     "{suspect} did not call init() within the elastic timeout of {amount} s"},
    {kAgentDied, "agent_died", Subject::kConnection, "the agent on {suspect} has died"},
    {kAgentUnreachable, "agent_unreachable", Subject::kConnection,
     "the agent on {suspect} can't be reached{: details}"},
    {kHostSilent, "host_silent", Subject::kConnection, "{suspect} has been silent for {amount} s"},
    {kConnectionBroken, "connection_broken", Subject::kConnection,
     "on host {reporter}: The connection to {suspect} failed{: details}"},
    {kAgentLeft, "agent_left", Subject::kOther, "the agent on {suspect} has left the job"},
    {kAgentMalformed, "agent_malformed", Subject::kOther, "the agent on {suspect} sent {details}"},
    {kHostError, "host_error", Subject::kOther, "on {suspect}: {details}"},
    {kHostPreempted, "host_preempted", Subject::kOther, "{suspect} got SIGTERM"},
    {kHostFailsRepeatedly, "host_fails_repeatedly", Subject::kOther,
     "the job has failed {amount} times in a row, and most errors name {suspect}"},
    {kLauncherEnded, "launcher_ended", Subject::kOther, "hvdrun has ended on {suspect}"},
    {kSupervisorFailed, "supervisor_failed", Subject::kOther, "{suspect}: {details}"},
    {kSupervisorLate, "supervisor_late", Subject::kOther, "{suspect}: {details}"},
    {kWrongVersion, "wrong_version", Subject::kOther, "{suspect}: {details}"},
    {kNoFolder, "no_folder", Subject::kOther, "{suspect}: {details}"},
    {kNoInterface, "no_interface", Subject::kOther, "{suspect}: {details}"},
    {kNoRouteToLauncher, "no_route_to_launcher", Subject::kOther, "{suspect}: {details}"},
    {kStalled, "stalled", Subject::kOther, "the job has stalled: {details}"},
    {kJobNotViable, "job_not_viable", Subject::kOther, "{details}"},
}};

constexpr bool RowsFollowTheKinds() {
  for (size_t index = 0; index < kRows.size(); ++index) {
    if (static_cast<size_t>(kRows[index].kind) != index) return false;
  }
  return true;
}
static_assert(RowsFollowTheKinds());

const Row& RowOf(Failure::Kind kind) { return kRows[static_cast<size_t>(kind)]; }

}  // namespace

bool Failure::IsAboutProcess() const {
  return IsEndOfProcess() || (!suspects.empty() && RowOf(kind).subject == Subject::kProcess);
}

bool Failure::IsEndOfProcess() const {
  return !suspects.empty() && RowOf(kind).subject == Subject::kEndOfProcess;
}

bool Failure::IsAboutConnection() const {
  return !suspects.empty() && RowOf(kind).subject == Subject::kConnection;
}

std::string Describe(const Suspect& suspect) {
  if (suspect.rank < 0 && suspect.worker < 0) return "host " + suspect.host;
  const std::string process = suspect.rank >= 0 ? absl::StrCat("rank ", suspect.rank)
                                                : absl::StrCat("worker ", suspect.worker);
  return suspect.host.empty() ? process : absl::StrCat(process, " on host ", suspect.host);
}

std::string Describe(const Failure& failure) {
  if (failure.suspects.empty() && failure.kind == kConnectionBroken) {
    return absl::StrCat("on host ", failure.reporter, ": ", failure.details);
  }
  if (failure.suspects.empty()) return failure.details;
  const bool has_status = failure.wait_status != Failure::kUnknownStatus;
  return absl::StrReplaceAll(
      RowOf(failure.kind).text,
      {{"{suspect}", Describe(failure.suspects.front())},
       {"{reporter}", failure.reporter},
       {"{details}", failure.details},
       {"{: details}", failure.details.empty() ? "" : ": " + failure.details},
       {"{exit}", has_status ? DescribeExit(failure.wait_status) : "has ended"},
       {"{amount}", absl::StrCat(failure.amount)}});
}

const char* NameOf(Failure::Kind kind) { return RowOf(kind).name; }

}  // namespace hvd
