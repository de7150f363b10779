// Ordered messages between sites: all that the algorithms need from a network.
#ifndef HVD_BACKENDS_ALGORITHMS_TRANSPORT_H_
#define HVD_BACKENDS_ALGORITHMS_TRANSPORT_H_

#include <cstddef>
#include <span>

#include "absl/status/status.h"

namespace hvd {

// The nth Send() to a site fills that site's nth Receive() from this one, which has the same size.
// Neither blocks, and their memory must stay valid until they have been awaited. Once any call has
// failed, all later ones do, and no memory is touched again. Only Abort() is thread-safe.
class Transport {
 public:
  virtual ~Transport() = default;

  // Returns when all `sites` are connected. Each site that is not connected yet must name this
  // site in its own Connect().
  virtual absl::Status Connect(std::span<const int> sites) = 0;
  virtual absl::Status Send(int site, std::span<const std::byte> data) = 0;
  virtual absl::Status Receive(int site, std::span<std::byte> data) = 0;
  // Waits for the oldest Receive() that has not been awaited.
  virtual absl::Status AwaitReceive() = 0;
  // Waits until the memory of every Send() is free. That may need the matching Receive().
  virtual absl::Status AwaitSends() = 0;
  virtual void Abort() = 0;
};

}  // namespace hvd

#endif  // HVD_BACKENDS_ALGORITHMS_TRANSPORT_H_
