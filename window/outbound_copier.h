#ifndef HVD_WINDOW_OUTBOUND_COPIER_H_
#define HVD_WINDOW_OUTBOUND_COPIER_H_

#include <cstddef>
#include <cstdint>

#include "window/tensor_view.h"

namespace hvd {

// Chooses between ordinary stores and streaming ones, which bypass the caches, from their times.
class StoreChoice {
 public:
  bool StreamsNext() const;
  // For the copy that StreamsNext() was about.
  void Note(double nanos_per_byte);

 private:
  bool StreamingIsBetter() const;

  uint64_t copies_ = 0;
  double ordinary_cost_ = 0, streaming_cost_ = 0;  // 0 until it has been tried.
};

// Copies a tensor into shared memory that another core reads next, and has read before.
//
// An ordinary store must first take its cache line back from that reader. If the two cores share no
// cache, as on different chiplets or sockets, streaming stores are more than twice as fast. If they
// share one, it is the reverse. Threads and virtual processors move, so this times its copies.
class OutboundCopier {
 public:
  // Like from.Read().
  void Copy(const TensorView& from, int64_t first, int64_t count, int64_t element_bytes,
            std::byte* to);

 private:
  StoreChoice choice_;
};

// Like memcpy(), with streaming stores where the processor has them.
void CopyPastCaches(std::byte* to, const std::byte* from, int64_t bytes);

}  // namespace hvd

#endif  // HVD_WINDOW_OUTBOUND_COPIER_H_
