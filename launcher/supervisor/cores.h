#ifndef HVD_LAUNCHER_SUPERVISOR_CORES_H_
#define HVD_LAUNCHER_SUPERVISOR_CORES_H_

namespace hvd::launcher {

// The physical cores that this process may keep busy, within its affinity and its cgroup's quota.
int CountCores();

}  // namespace hvd::launcher

#endif  // HVD_LAUNCHER_SUPERVISOR_CORES_H_
