#ifndef HVD_WINDOW_HOST_MOVER_H_
#define HVD_WINDOW_HOST_MOVER_H_

#include "window/mover.h"
#include "window/outbound_copier.h"

namespace hvd {

// Carries out moves in host memory, at once.
class HostMover final : public Mover {
 public:
  void Add(const Move& move) override;

 private:
  // Returns false if the move is more than a copy.
  bool TryCopy(const Move& move);

  OutboundCopier outbound_;
};

}  // namespace hvd

#endif  // HVD_WINDOW_HOST_MOVER_H_
