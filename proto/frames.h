// Records in a stream of bytes: each is preceded by its length, in four bytes.
#ifndef HVD_PROTO_FRAMES_H_
#define HVD_PROTO_FRAMES_H_

#include <cstdint>
#include <cstring>
#include <optional>
#include <string>

#include "absl/strings/string_view.h"
#include "proto/wire.h"

namespace hvd {

inline constexpr uint32_t kMaxFrameBytes = 64 << 20;

// Bytes that have been written or received, and not yet passed on.
class FrameQueue {
 public:
  template <typename Sharing = wire::Inline>
  void Push(const auto& record, Sharing&& sharing = {}) {
    Compact();
    const size_t header = bytes_.size();
    bytes_.append(sizeof(uint32_t), '\0');
    wire::Writer<std::remove_reference_t<Sharing>>(bytes_, sharing)(record);
    const auto length = static_cast<uint32_t>(bytes_.size() - header - sizeof(uint32_t));
    std::memcpy(&bytes_[header], &length, sizeof(length));
  }
  void Append(absl::string_view bytes) {
    Compact();
    bytes_.append(bytes.data(), bytes.size());
  }

  absl::string_view unread() const { return absl::string_view(bytes_).substr(read_); }
  void Consume(size_t count) { read_ += count; }

  // The length that the next frame claims, or 0 if that has not arrived.
  uint32_t NextLength() const {
    uint32_t length = 0;
    if (unread().size() >= sizeof(length)) std::memcpy(&length, unread().data(), sizeof(length));
    return length;
  }
  // The next frame if it is whole. Valid until the next Push() or Append().
  std::optional<absl::string_view> Pop() {
    const size_t length = NextLength();
    if (unread().size() < sizeof(uint32_t) + length) return std::nullopt;
    const absl::string_view frame = unread().substr(sizeof(uint32_t), length);
    Consume(sizeof(uint32_t) + length);
    return frame;
  }

 private:
  void Compact() {
    if (read_ > bytes_.size() / 2) bytes_.erase(0, std::exchange(read_, 0));
  }

  std::string bytes_;
  size_t read_ = 0;
};

}  // namespace hvd

#endif  // HVD_PROTO_FRAMES_H_
