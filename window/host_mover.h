#ifndef HVD_WINDOW_HOST_MOVER_H_
#define HVD_WINDOW_HOST_MOVER_H_

#include "window/mover.h"

namespace hvd {

// Carries out moves in host memory, at once.
class HostMover final : public Mover {
 public:
  void Add(const Move& move) override;
};

}  // namespace hvd

#endif  // HVD_WINDOW_HOST_MOVER_H_
