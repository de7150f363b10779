// What an allreduce moves and how it is summed, apart from the route that it takes.
#ifndef HVD_BACKENDS_PAYLOAD_H_
#define HVD_BACKENDS_PAYLOAD_H_

#include <cstddef>
#include <cstdint>
#include <span>

namespace hvd {

// Units from `begin` up to `end`. A unit is the least that can travel alone.
struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
  // The `index`th of `parts` nearly equal parts.
  Range Part(int64_t index, int64_t parts) const {
    return {begin + size() * index / parts, begin + size() * (index + 1) / parts};
  }
};

// A partial result from another site.
struct Contribution {
  const std::byte* wire = nullptr;
  int ranks = 0;
  bool comes_first = true;  // Whether it is the left operand.
};

// Bytes that travel as they are. Subclasses add the arithmetic.
class Payload {
 public:
  Payload(void* wire, int64_t unit_bytes)
      : wire_(static_cast<std::byte*>(wire)), unit_bytes_(unit_bytes) {}
  virtual ~Payload() = default;

  int64_t unit_bytes() const { return unit_bytes_; }
  std::span<std::byte> Wire(Range range) const {
    return {wire_ + range.begin * unit_bytes_, static_cast<size_t>(range.size() * unit_bytes_)};
  }
  // Brings Wire(range) up to date with this site's partial result. Called once for each unit,
  // after its last Merge().
  virtual void Seal(Range /*range*/) {}
  // Adds `other` to this site's partial result, which covers `ranks` ranks.
  virtual void Merge(Range /*range*/, int /*ranks*/, const Contribution& /*other*/) {}

 private:
  std::byte* wire_;
  int64_t unit_bytes_;
};

}  // namespace hvd

#endif  // HVD_BACKENDS_PAYLOAD_H_
