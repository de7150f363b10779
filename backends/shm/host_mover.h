#ifndef HVD_BACKENDS_SHM_HOST_MOVER_H_
#define HVD_BACKENDS_SHM_HOST_MOVER_H_

#include "backends/shm/mover.h"

namespace hvd {

// Carries out moves in host memory, at once.
class HostMover final : public Mover {
 public:
  void Add(const Move& move) override;
};

}  // namespace hvd

#endif  // HVD_BACKENDS_SHM_HOST_MOVER_H_
