// How the ranks of a job that has no hvdrun come to the same rendezvous, with the same token.
#ifndef HVD_CLIENT_BOOTSTRAP_MEETING_H_
#define HVD_CLIENT_BOOTSTRAP_MEETING_H_

#include <functional>

#include "absl/status/status.h"
#include "client/bootstrap/launchers.h"
#include "proto/records.h"

namespace hvd {

// Fills in the job, its token and its rendezvous. Starts the rendezvous if this rank is the one to,
// and waits until the rendezvous answers.
absl::Status ArrangeMeeting(const Launch& launch, const std::function<bool()>& interrupted,
                            Hello& hello);

}  // namespace hvd

#endif  // HVD_CLIENT_BOOTSTRAP_MEETING_H_
