// The tags by which libfabric matches a message with its receive. From the highest bits down:
//
//     key | kind | sending site | sequence number
//
// An endpoint takes messages from anyone on the network. The key is derived from the job's secret
// and the receiving site, so that a message from outside the job matches no receive.
#ifndef HVD_BACKENDS_FABRIC_TAGS_H_
#define HVD_BACKENDS_FABRIC_TAGS_H_

#include <bit>
#include <cstdint>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "platform/crypto.h"

namespace hvd::fabric {

class Tags {
 public:
  // Slingshot has this many. It leaves a key of 16 bits for 1,024 hosts.
  static constexpr int kLeastBits = 48;

  Tags(std::string secret, int bits, int site_count)
      : secret_(std::move(secret)),
        bits_(bits),
        kind_shift_(kSequenceBits +
                    static_cast<int>(std::bit_width(static_cast<unsigned>(site_count - 1)))) {}

  uint64_t KeyOf(int receiver) const {
    const std::string digits = Prove(secret_, absl::StrCat("fabric/key/", receiver)).substr(0, 16);
    const int shift = kind_shift_ + kKindBits;
    return std::stoull(digits, nullptr, 16) >> (64 - bits_ + shift) << shift;
  }

  // A direction's first piece is the proof of the secret. It has no key, so that a wrong secret is
  // an error and not a silence.
  uint64_t OfPiece(uint64_t key, int sender, uint64_t sequence) const {
    if (sequence == 0) return Join(0, kProof, sender);
    return Join(key, kData, sender) | (sequence & ((uint64_t{1} << kSequenceBits) - 1));
  }
  uint64_t OfBeat(uint64_t key, int sender) const { return Join(key, kBeat, sender); }

  uint64_t sender_mask() const {
    return (uint64_t{1} << kind_shift_) - (uint64_t{1} << kSequenceBits);
  }
  int SenderOf(uint64_t tag) const {
    return static_cast<int>((tag & sender_mask()) >> kSequenceBits);
  }

 private:
  enum Kind : uint8_t { kProof, kData, kBeat };
  static constexpr int kKindBits = 2;
  static constexpr int kSequenceBits = 20;

  uint64_t Join(uint64_t key, Kind kind, int sender) const {
    return key | uint64_t{kind} << kind_shift_ | static_cast<uint64_t>(sender) << kSequenceBits;
  }

  std::string secret_;
  int bits_;
  int kind_shift_;
};

}  // namespace hvd::fabric

#endif  // HVD_BACKENDS_FABRIC_TAGS_H_
