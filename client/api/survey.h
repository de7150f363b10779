// Passes over a tensor's bytes, at about the speed of memory.
#ifndef HVD_CLIENT_API_SURVEY_H_
#define HVD_CLIENT_API_SURVEY_H_

#include <cstddef>
#include <cstdint>
#include <span>

#include "proto/types.h"

namespace hvd {

// True for any dtype that has no NaN.
bool AreFinite(std::span<const std::byte> bytes, DType dtype);

// Changes with any one 32-bit word, and with the words' order. It is no defence against forgery.
uint64_t Checksum(std::span<const std::byte> bytes);

}  // namespace hvd

#endif  // HVD_CLIENT_API_SURVEY_H_
