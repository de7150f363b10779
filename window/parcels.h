// A parcel is all that one member gives to a small collective, packed into one run of bytes. It
// travels with the request, on a card or along the agents' tree, so no window is needed.
#ifndef HVD_WINDOW_PARCELS_H_
#define HVD_WINDOW_PARCELS_H_

#include <cstddef>
#include <cstdint>
#include <span>

#include "absl/functional/function_ref.h"
#include "proto/records.h"
#include "window/tensor_view.h"

namespace hvd {

// The layout of one collective's parcels.
class ParcelFormat {
 public:
  enum class Sums {
    kAtTheEnd,  // Each member reduces all parcels.
    kOnTheWay,  // Agents reduce them, so 16-bit floats travel as float32.
  };
  // Beyond every limit on parcels, and safe to add up.
  static constexpr int64_t kTooLarge = int64_t{1} << 40;

  // Whether collectives like this can be carried out with parcels, if they are small.
  static bool Suits(const Signature& signature);

  // For a signature that suits, and that outlives this object.
  ParcelFormat(const Signature& signature, Sums sums) : signature_(signature), sums_(sums) {}

  // Whether the parcels of any number of members become one, no larger than the largest of them.
  bool Folds() const;
  // Of the parcel of a rank with those row counts, which may be any numbers.
  int64_t Bytes(int rank, std::span<const int64_t> rows) const;
  void Pack(int rank, std::span<const int64_t> rows, std::span<const Operand> operands,
            std::byte* parcel) const;
  // For a reduction: adds the parcel `from` to `into`.
  void Fold(const std::byte* from, std::byte* into) const;

  // Writes one member's outputs. `rows` are those of all members. If sums are made on the way and
  // the parcels fold, every member's parcel is the folded one.
  using ParcelOf = absl::FunctionRef<const std::byte*(int member)>;
  void Unpack(std::span<const int> ranks, int member, std::span<const int64_t> rows,
              ParcelOf parcel_of, std::span<const Operand> operands) const;

 private:
  DType TravelsAs(DType dtype) const;
  int64_t Count(int rank, std::span<const int64_t> rows, int tensor) const;
  // Of one tensor within a parcel, with its padding.
  int64_t Extent(int64_t count, int tensor) const;
  void UnpackSums(int members, int member, ParcelOf parcel_of,
                  std::span<const Operand> operands) const;
  void UnpackBlocks(std::span<const int> ranks, int member, std::span<const int64_t> rows,
                    ParcelOf parcel_of, std::span<const Operand> operands) const;

  const Signature& signature_;
  const Sums sums_;
};

}  // namespace hvd

#endif  // HVD_WINDOW_PARCELS_H_
