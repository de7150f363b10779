#ifndef HVD_WINDOW_MOVER_H_
#define HVD_WINDOW_MOVER_H_

#include <cstddef>
#include <cstdint>

#include "window/reduce/kernels.h"
#include "window/tensor_view.h"

namespace hvd {

// The elements of a tensor from `first` on, or none if `view` is null.
struct TensorPart {
  const TensorView* view = nullptr;
  int64_t first = 0;
};

// The one operation that a rank applies to data, on a processor or on a GPU. It reduces `count`
// elements of `input` and of `rows`, scales the result, and writes it to every destination that is
// set. A row is another member's elements in a window. A copy is the reduction of one input.
struct Move {
  DType dtype = DType::kUint8;
  ReduceOp op = ReduceOp::kSum;
  int64_t count = 0;

  TensorPart input;
  double prescale = 1;     // For `input` alone.
  int input_position = 0;  // How many rows come before `input` in the order of the reduction.
  std::byte* rows = nullptr;
  int64_t row_bytes = 0;  // From one row to the next.
  int row_count = 0;

  Scale scale;
  bool overwrite_rows = false;
  std::byte* result = nullptr;  // A place in the window, or null.
  TensorPart output;
};

class Mover {
 public:
  virtual ~Mover() = default;
  // The moves of one stage of one step touch no common element, so they may run in any order.
  virtual void Add(const Move& move) = 0;
};

}  // namespace hvd

#endif  // HVD_WINDOW_MOVER_H_
