#ifndef HVD_PROTO_BYTE_RING_H_
#define HVD_PROTO_BYTE_RING_H_

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>

#include "proto/frames.h"

namespace hvd {

// Twice the size of a real cache line, because processors fetch lines in pairs.
inline constexpr size_t kCacheLine = 128;

// A pipe in zeroed shared memory, with one writer and one reader. Records of any size flow through
// it. Neither side reads or writes out of bounds, even if the other corrupts the counters. Those
// are sequentially consistent, because threads sleep on a Bell until they change.
class ByteRing {
 public:
  static constexpr size_t kCapacity = 64 << 10;

  // Moves as much as fits. If some is left, the reader's next Read() returns true.
  void Write(FrameQueue& from) {
    if (WriteSome(from)) return;
    writer_waits_.store(true);
    WriteSome(from);
  }

  bool empty() const { return written_.load() == read_.load(std::memory_order_relaxed); }

  // Takes all that is there. Returns whether the writer must be woken, to write more.
  bool Read(FrameQueue& into) {
    const uint64_t at = read_.load(std::memory_order_relaxed);
    const size_t count = std::min<uint64_t>(written_.load() - at, kCapacity);
    const size_t before_end = std::min(count, kCapacity - at % kCapacity);
    into.Append({&bytes_[at % kCapacity], before_end});
    into.Append({bytes_, count - before_end});
    read_.store(at + count);
    return writer_waits_.load() && writer_waits_.exchange(false);
  }

 private:
  bool WriteSome(FrameQueue& from) {
    const absl::string_view source = from.unread();
    const uint64_t at = written_.load(std::memory_order_relaxed);
    const size_t room = kCapacity - std::min<uint64_t>(at - read_.load(), kCapacity);
    const size_t count = std::min(source.size(), room);
    const size_t before_end = std::min(count, kCapacity - at % kCapacity);
    std::memcpy(&bytes_[at % kCapacity], source.data(), before_end);
    std::memcpy(bytes_, source.data() + before_end, count - before_end);
    written_.store(at + count);
    from.Consume(count);
    return count == source.size();
  }

  alignas(kCacheLine) std::atomic<uint64_t> written_{0};
  std::atomic<bool> writer_waits_{false};
  alignas(kCacheLine) std::atomic<uint64_t> read_{0};
  alignas(kCacheLine) char bytes_[kCapacity];
};

}  // namespace hvd

#endif  // HVD_PROTO_BYTE_RING_H_
