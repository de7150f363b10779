// How hvdrun answers the Python code that calls it. See proto/driver.proto.
#ifndef HVD_LAUNCHER_JOB_OUTCOME_H_
#define HVD_LAUNCHER_JOB_OUTCOME_H_

#include <string>

#include "absl/status/status.h"
#include "launcher/job/incident.h"
#include "proto/driver.pb.h"

namespace hvd::launcher {

wire::JobOutcome OutcomeOf(int exit_code, const Incident& incident);

// Writes the message as one line of JSON. False if the reader has gone.
bool WriteJsonLine(int fd, const google::protobuf::Message& message);
absl::Status ParseJson(const std::string& text, google::protobuf::Message& message);

}  // namespace hvd::launcher

#endif  // HVD_LAUNCHER_JOB_OUTCOME_H_
