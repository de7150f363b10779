#ifndef HVD_BACKENDS_BACKEND_H_
#define HVD_BACKENDS_BACKEND_H_

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "backends/payload.h"
#include "proto/key_value_store.h"
#include "window/collectives.h"

namespace hvd {

// One generation's connections between hosts. It must outlive what it opens.
class Backend {
 public:
  virtual ~Backend() = default;
  // Called by all sites of the group at the same point in their order of calls. It may block.
  virtual absl::StatusOr<std::unique_ptr<Collectives>> Open(const Group& group) = 0;
  // Collectives up to this size take a tree, and larger ones a ring, if the back end has both. All
  // sites of a group must have the same threshold at each call.
  virtual void SetTreeThreshold(int64_t /*bytes*/) {}
  // From any thread: makes the running call, and all later ones, fail within milliseconds.
  virtual void Abort() = 0;
};

}  // namespace hvd

#endif  // HVD_BACKENDS_BACKEND_H_
