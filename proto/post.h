// The envelopes of the post, which carries tensors from one rank to one other. Within a host they
// lie in shared memory (window/post), and between hosts they travel as Mail (proto/records.h).
//
// A sender makes an Offer. Once a receive has matched it, the receiver gives an Answer. A small
// tensor is enclosed in its offer. A larger one follows the answer in Pieces or, between hosts, in
// a Shipment. So a send ends only after its receive has begun, and both ranks learn of a mismatch.
#ifndef HVD_PROTO_POST_H_
#define HVD_PROTO_POST_H_

#include <cstdint>
#include <string>
#include <variant>

#include "proto/records.h"

namespace hvd {

inline constexpr int64_t kMaxEnclosedBytes = 8 << 10;
// An encoded envelope: its enclosure, its name, and a few numbers.
inline constexpr int64_t kMaxEnvelopeBytes = kMaxEnclosedBytes + kMaxNameBytes + 128;
// How many shipments a host can have under way at once. See window/post/post_segment.h.
inline constexpr int kDocks = 2;

// A send and a receive match if their labels are equal.
struct Label {
  int set = kGlobalSet;
  int64_t removals = 0;  // Of earlier sets with that id, since ids are reused.
  int64_t tag = 0;
  std::string name;

  bool operator==(const Label&) const = default;
  bool IsValid() const { return name.size() <= kMaxNameBytes; }
  static void Fields(auto& self, auto& visit) {
    visit(self.set, self.removals, self.tag, self.name);
  }
};

// What the two ranks must agree on, once they have matched. Shapes may differ.
struct Contents {
  DType dtype = DType::kUint8;
  int64_t elements = 0;
  bool on_device = false;

  int64_t bytes() const { return elements * SizeOf(dtype); }

  bool operator==(const Contents&) const = default;
  bool IsValid() const {
    return static_cast<int>(dtype) < kDTypeCount && elements >= 0 && elements <= kMaxTensorElements;
  }
  static void Fields(auto& self, auto& visit) { visit(self.dtype, self.elements, self.on_device); }
};

struct Offer {
  int64_t id = 0;  // The sender's count of its offers. Every later envelope repeats it.
  Label label;
  Contents contents;
  bool has_callback = false;  // The send must finish even if no thread waits for it.
  std::string enclosure;      // The whole tensor, or nothing.

  bool encloses_all() const { return std::ssize(enclosure) == contents.bytes(); }
  bool IsValid() const {
    return enclosure.empty() ||
           (encloses_all() && enclosure.size() <= kMaxEnclosedBytes && !contents.on_device);
  }
  static void Fields(auto& self, auto& visit) {
    visit(self.id, self.label, self.contents, self.has_callback, self.enclosure);
  }
};

struct Answer {
  enum class Verdict : uint8_t { kAccepted, kMismatched, kWithdrawn };

  int64_t id = 0;
  Verdict verdict = Verdict::kAccepted;
  Contents expected;  // By the receiver, if that is a mismatch.

  bool IsValid() const { return verdict <= Verdict::kWithdrawn; }
  static void Fields(auto& self, auto& visit) { visit(self.id, self.verdict, self.expected); }
};

// Asks for an offer back. The receiver decides, since it may already have matched the offer.
struct Withdrawal {
  int64_t id = 0;
  static void Fields(auto& self, auto& visit) { visit(self.id); }
};

// Within a host: the next bytes of the tensor lie beside this envelope.
struct Piece {
  int64_t id = 0;
  static void Fields(auto& self, auto& visit) { visit(self.id); }
};

// Accepts an offer from another host that encloses nothing. It is addressed to the sender, but goes
// to the root agent, which sends each of the two ranks a Shipment. That gives all hosts one order.
struct ShipmentWanted {
  int64_t id = 0;
  int64_t bytes = 0;

  bool IsValid() const {
    return bytes > 0 && bytes <= kMaxTensorElements * SizeOf(DType::kComplex128);
  }
  static void Fields(auto& self, auto& visit) { visit(self.id, self.bytes); }
};

struct Shipment {
  ShipmentWanted wanted;
  bool outbound = false;  // Whether the addressee is the sender.
  // The addressee's agent fills in where in its host's memory the bytes will pass.
  int dock = 0;
  uint64_t first_step = 0;

  bool IsValid() const { return dock >= 0 && dock < kDocks; }
  static void Fields(auto& self, auto& visit) {
    visit(self.wanted, self.outbound, self.dock, self.first_step);
  }
};

using Envelope = std::variant<Offer, Answer, Withdrawal, Piece, ShipmentWanted, Shipment>;

}  // namespace hvd

#endif  // HVD_PROTO_POST_H_
