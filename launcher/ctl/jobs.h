#ifndef HVD_LAUNCHER_CTL_JOBS_H_
#define HVD_LAUNCHER_CTL_JOBS_H_

#include "proto/status.pb.h"

namespace hvd::ctl {

// Adds the jobs that have an agent or an hvdrun on this machine; this user's with all their hosts.
void GatherJobs(wire::Overview& overview);

}  // namespace hvd::ctl

#endif  // HVD_LAUNCHER_CTL_JOBS_H_
