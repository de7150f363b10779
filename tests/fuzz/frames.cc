// The framing of byte streams: on links between agents, in the rings, and on a supervisor's pipe.
#include "launcher/system/frames.h"

#include <memory>

#include "proto/byte_ring.h"
#include "proto/frames.h"
#include "tests/fuzz/targets.h"

namespace hvd::fuzz {
namespace {

struct Split {
  std::vector<std::string> frames;
  std::string rest;
  bool operator==(const Split&) const = default;
};

// Each of these feeds `stream` to a parser, `piece` bytes at a time.
Split SplitWithQueue(absl::string_view stream, size_t piece) {
  Split split;
  FrameQueue queue;
  for (size_t at = 0; at < stream.size(); at += piece) {
    queue.Append(stream.substr(at, piece));
    while (const auto frame = queue.Pop()) split.frames.emplace_back(*frame);
  }
  split.rest = std::string(queue.unread());
  return split;
}
Split SplitWithUnframe(absl::string_view stream, size_t piece) {
  Split split;
  for (size_t at = 0; at < stream.size(); at += piece) {
    split.rest += std::string(stream.substr(at, piece));
    while (auto frame = launcher::Unframe(split.rest)) split.frames.push_back(*std::move(frame));
  }
  return split;
}

// The input is the size of the pieces in which the stream arrives, then the stream.
template <Split (*kSplit)(absl::string_view, size_t)>
bool CheckFrames(absl::string_view input) {
  const size_t piece = 1 + TakeByte(input);
  const Split split = kSplit(input, piece);
  Require(split == kSplit(input, input.size() + 1), "frames do not depend on how bytes arrive");
  std::string joined;
  for (const std::string& frame : split.frames) joined += launcher::Frame(frame);
  Require(joined + split.rest == input, "the frames and the rest make up the stream");
  return split.rest.empty();
}

std::vector<std::string> FrameSeeds() {
  return {"\2" + launcher::Frame("one") + launcher::Frame("") +
          launcher::Frame(std::string(300, 'x'))};
}

// The input is a list of two-byte commands for a writer, a reader, and a peer that overwrites the
// ring's counters. Returns whether that peer has left them alone.
bool CheckRing(absl::string_view input) {
  // The period of the data is a prime, so that bytes in the wrong place show.
  constexpr size_t kPeriod = 251, kUnit = 509;
  static const std::string kPattern = [] {
    std::string pattern(kPeriod + 256 * kUnit, '\0');
    for (size_t i = 0; i < pattern.size(); ++i) pattern[i] = static_cast<char>(i % kPeriod);
    return pattern;
  }();
  const auto pattern = [](size_t from, size_t size) {
    return absl::string_view(kPattern).substr(from % kPeriod, size);
  };
  const auto ring = std::make_unique<ByteRing>();
  FrameQueue unsent, arrived;
  size_t sent = 0, received = 0;
  bool intact = true, writer_waits = false;
  for (input = input.substr(0, 64); !input.empty();) {
    const uint8_t command = TakeByte(input), value = TakeByte(input);
    if (command < 100) {
      const size_t size = value * kUnit + command;
      unsent.Append(pattern(std::exchange(sent, sent + size), size));
      ring->Write(unsent);
      writer_waits |= !unsent.unread().empty();
    } else if (command < 200) {
      const bool wakes_writer = ring->Read(arrived);
      const absl::string_view bytes = arrived.unread();
      Require(bytes.size() <= ByteRing::kCapacity, "a read yields no more than the ring holds");
      Require(!intact || bytes == pattern(received, bytes.size()), "bytes arrive unchanged");
      received += bytes.size();
      Require(!intact || received + unsent.unread().size() == sent, "no byte is lost");
      Require(wakes_writer == std::exchange(writer_waits, false), "a waiting writer is woken");
      arrived.Consume(bytes.size());
    } else {
      // Each of the two counters starts a cache line.
      auto* counter = reinterpret_cast<uint8_t*>(ring.get()) + command % 2 * kCacheLine;
      counter[command / 2 % sizeof(uint64_t)] = value;
      intact = false;
    }
  }
  return intact;
}

}  // namespace

Target Frames() { return {"frames", CheckFrames<SplitWithQueue>, FrameSeeds()}; }

Target SupervisorFrames() {
  return {"supervisor_frames", CheckFrames<SplitWithUnframe>, FrameSeeds()};
}

Target Ring() { return {"ring", CheckRing, {"\x01\x50\x70\x01\x02\xf0\x70\x01\x03\x01\x70\x01"}}; }

}  // namespace hvd::fuzz
