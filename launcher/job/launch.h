#ifndef HVD_LAUNCHER_JOB_LAUNCH_H_
#define HVD_LAUNCHER_JOB_LAUNCH_H_

#include "launcher/options/options.h"
#include "proto/driver.pb.h"

namespace hvd::launcher {

// Runs a job from start to end, and returns hvdrun's exit code. Call it before any thread starts.
int Launch(const Options& options, double time_scale, wire::JobOutcome& outcome);

}  // namespace hvd::launcher

#endif  // HVD_LAUNCHER_JOB_LAUNCH_H_
