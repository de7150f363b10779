#include "window/outbound_copier.h"

#include <algorithm>
#include <chrono>
#include <cstring>

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

namespace hvd {
namespace {

constexpr int64_t kLeastTimedBytes = 32 << 10;
// Streaming also slows the reader, who must then go to memory, so it has to win clearly.
constexpr double kLeastGain = 1.5;
// The way that is not in use gets one of so many copies, to keep its cost known.
constexpr int kCopiesForEachTrial = 64;
// An interrupted copy says little, so one time can raise a cost only by this factor.
constexpr double kSteepestRise = 1.25;

}  // namespace

bool StoreChoice::StreamingIsBetter() const {
  return streaming_cost_ > 0 && streaming_cost_ * kLeastGain < ordinary_cost_;
}

bool StoreChoice::StreamsNext() const {
  // The first copies fault the window's pages in, so the first trial comes after them.
  const bool is_trial = copies_ % kCopiesForEachTrial == kCopiesForEachTrial / 4;
  return StreamingIsBetter() != is_trial;
}

void StoreChoice::Note(double nanos_per_byte) {
  double& cost = StreamsNext() ? streaming_cost_ : ordinary_cost_;
  cost = cost == 0 ? nanos_per_byte : std::min(nanos_per_byte, cost * kSteepestRise);
  ++copies_;
}

void CopyPastCaches(std::byte* to, const std::byte* from, int64_t bytes) {
  int64_t done = 0;
#if defined(__x86_64__)
  constexpr int64_t kLine = 64;
  done = std::min(bytes, static_cast<int64_t>(-reinterpret_cast<uintptr_t>(to) % kLine));
  std::memcpy(to, from, done);
  for (; done + kLine <= bytes; done += kLine) {
    const auto* source = reinterpret_cast<const __m128i*>(from + done);
    auto* target = reinterpret_cast<__m128i*>(to + done);
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) _mm_stream_si128(target + i, _mm_loadu_si128(source + i));
  }
  _mm_sfence();  // Or the store that publishes these bytes could overtake them.
#endif
  std::memcpy(to + done, from + done, bytes - done);
}

void OutboundCopier::Copy(const TensorView& from, int64_t first, int64_t count,
                          int64_t element_bytes, std::byte* to) {
  const int64_t bytes = count * element_bytes;
  if (bytes < kLeastTimedBytes || !from.data || !from.contiguous()) {
    return from.Read(first, count, element_bytes, to);
  }
  const auto began = std::chrono::steady_clock::now();
  if (choice_.StreamsNext()) {
    CopyPastCaches(to, from.data + first * element_bytes, bytes);
  } else {
    from.Read(first, count, element_bytes, to);
  }
  const std::chrono::duration<double, std::nano> took = std::chrono::steady_clock::now() - began;
  choice_.Note(took.count() / static_cast<double>(bytes));
}

}  // namespace hvd
