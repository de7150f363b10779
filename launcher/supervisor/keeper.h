#ifndef HVD_LAUNCHER_SUPERVISOR_KEEPER_H_
#define HVD_LAUNCHER_SUPERVISOR_KEEPER_H_

namespace hvd::launcher {

// `hvdrun --supervise`. Prepares the host and forks its supervisor. Whichever of the two is killed,
// the other ends all that the job has left on the host.
int KeepHost();

}  // namespace hvd::launcher

#endif  // HVD_LAUNCHER_SUPERVISOR_KEEPER_H_
