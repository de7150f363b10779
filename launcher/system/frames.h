// How the messages of supervisor.proto travel on a byte stream.
#ifndef HVD_LAUNCHER_SYSTEM_FRAMES_H_
#define HVD_LAUNCHER_SYSTEM_FRAMES_H_

#include <cstdint>
#include <optional>
#include <string>

#include "absl/strings/str_cat.h"
#include "proto/types.h"

namespace hvd::launcher {

// hvdrun's only argument when it is to be a supervisor.
inline constexpr char kSuperviseFlag[] = "--supervise";
inline constexpr int64_t kAgentWorker = -1;

// A supervisor's first line is this and its release. Login scripts may print anything before it.
inline constexpr char kGreeting[] = "hvd supervisor ";
inline std::string Release() {
  return absl::StrCat(kVersion, " (protocol ", kProtocolVersion, ")");
}

// Four bytes of length, lowest first, and then the message.
inline constexpr size_t kFrameHeaderBytes = 4;

inline std::string Frame(const std::string& message) {
  std::string frame;
  for (size_t i = 0; i < kFrameHeaderBytes; ++i)
    frame += static_cast<char>(message.size() >> 8 * i);
  return frame + message;
}

// Takes the first message out of `stream`, if it is whole.
inline std::optional<std::string> Unframe(std::string& stream) {
  if (stream.size() < kFrameHeaderBytes) return std::nullopt;
  size_t length = 0;
  for (size_t i = 0; i < kFrameHeaderBytes; ++i) {
    length |= size_t{static_cast<uint8_t>(stream[i])} << 8 * i;
  }
  if (stream.size() < kFrameHeaderBytes + length) return std::nullopt;
  std::string message = stream.substr(kFrameHeaderBytes, length);
  stream.erase(0, kFrameHeaderBytes + length);
  return message;
}

}  // namespace hvd::launcher

#endif  // HVD_LAUNCHER_SYSTEM_FRAMES_H_
