// hvdrun's modes for drivers that start the workers themselves, as Ray and Spark do. Both speak the
// messages of proto/driver.proto on standard input and output.
#ifndef HVD_LAUNCHER_JOB_STEER_H_
#define HVD_LAUNCHER_JOB_STEER_H_

#include "absl/status/status.h"

namespace hvd::launcher {

// Each of these is hvdrun's only argument.
inline constexpr char kPlaceFlag[] = "--place";
inline constexpr char kSteerFlag[] = "--steer";

// Answers one line of slots with their placements.
absl::Status PlaceForDriver();
// Serves the rendezvous of an elastic job and runs its policy, until the job or the input ends.
absl::Status SteerForDriver();

}  // namespace hvd::launcher

#endif  // HVD_LAUNCHER_JOB_STEER_H_
