// Converts between Python's tensors and libhvd's views of them.
#ifndef PLUGINS_NATIVE_TENSORS_H_
#define PLUGINS_NATIVE_TENSORS_H_

#include "plugins/native/python.h"
// Python.h must come first.
#include <deque>
#include <memory>
#include <vector>

#include "hvd/hvd.h"
#include "plugins/native/dlpack.h"

namespace hvd::python {

// The views of one submission.
struct TensorViews {
  std::vector<hvd_tensor> tensors;
  // Shapes and strides that were read from Python objects. The views point into them.
  std::vector<std::vector<int64_t>> dimensions;
  void* stream = nullptr;  // The framework's current stream, if the tensors are on a GPU.
};

// Reads a DLPack capsule or a type with an exchange table directly. All else goes to `describe`.
class TensorReader {
 public:
  TensorReader() = default;
  explicit TensorReader(Ref describe) : describe_(std::move(describe)) {}

  // The view is valid while `object` lives unchanged.
  bool Append(PyObject* object, TensorViews& views);

 private:
  struct KnownType {
    Ref type;
    const dlpack::ExchangeTable* table = nullptr;
    Ref is_negated;  // The type's is_neg method, if it has one.
  };

  const KnownType& Know(PyObject* type);
  bool TryExchange(PyObject* object, TensorViews& views);
  bool AppendDescribed(PyObject* object, TensorViews& views);

  Ref describe_;
  std::deque<KnownType> known_types_;  // Grows without moving its entries.
};

// A DLPack capsule for a result that `op` owns. Its consumer may free it without the GIL.
Ref ExportResult(std::shared_ptr<hvd_op> op, const hvd_tensor& result);

// A DLPack capsule for `tensor`, a view of `owner`, as a matrix of `rows` rows, or with 0 as a
// vector. None unless it is contiguous, on the CPU, and divides evenly. Nothing may consume it.
Ref ExportAsRows(PyObject* owner, const hvd_tensor& tensor, int64_t rows);

}  // namespace hvd::python

#endif  // PLUGINS_NATIVE_TENSORS_H_
