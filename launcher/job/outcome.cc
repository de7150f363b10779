#include "launcher/job/outcome.h"

#include <google/protobuf/util/json_util.h>

#include <cstring>

#include "absl/strings/str_cat.h"
#include "launcher/job/policy.h"
#include "launcher/system/child.h"

namespace hvd::launcher {

wire::JobOutcome OutcomeOf(int exit_code, const Incident& incident) {
  wire::JobOutcome outcome;
  if (exit_code == 0) return outcome;
  if (exit_code != kJobFailed) {
    outcome.set_result(wire::JobOutcome::INTERRUPTED);
    outcome.set_report(absl::StrCat("the job was stopped by SIG", sigabbrev_np(exit_code - 128)));
    return outcome;
  }
  outcome.set_result(wire::JobOutcome::FAILED);
  outcome.set_report(incident.Report());
  const std::vector<Failure> causes = incident.Conclude().causes;
  if (causes.empty()) return outcome;
  wire::JobOutcome::Cause& cause = *outcome.mutable_cause();
  cause.set_kind(NameOf(causes.front().kind));
  cause.set_details(causes.front().details);
  for (const Suspect& suspect : causes.front().suspects) {
    cause.add_hosts(suspect.host);
    if (suspect.rank >= 0) cause.add_ranks(suspect.rank);
  }
  return outcome;
}

bool WriteJsonLine(int fd, const google::protobuf::Message& message) {
  google::protobuf::util::JsonPrintOptions options;
  options.always_print_primitive_fields = true;
  std::string line;
  return google::protobuf::util::MessageToJsonString(message, &line, options).ok() &&
         WriteAll(fd, line + "\n");
}

absl::Status ParseJson(const std::string& text, google::protobuf::Message& message) {
  const auto parsed = google::protobuf::util::JsonStringToMessage(text, &message);
  return parsed.ok() ? absl::OkStatus() : absl::InvalidArgumentError(parsed.ToString());
}

}  // namespace hvd::launcher
