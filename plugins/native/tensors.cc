#include "plugins/native/tensors.h"

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

namespace hvd::python {
namespace {

std::optional<hvd_tensor> FromDlpack(const dlpack::Tensor& tensor) {
  const auto* dtype = std::find(dlpack::kDataTypes.begin(), dlpack::kDataTypes.end(), tensor.dtype);
  const bool on_cpu =
      tensor.device_type == dlpack::kCpu || tensor.device_type == dlpack::kPinnedCpu;
  if (dtype == dlpack::kDataTypes.end() || (!on_cpu && tensor.device_type != dlpack::kCuda)) {
    return std::nullopt;
  }
  return hvd_tensor{.data = static_cast<char*>(tensor.data) + tensor.byte_offset,
                    .shape = tensor.shape,
                    .strides = tensor.strides,
                    .ndim = tensor.ndim,
                    .dtype = static_cast<int32_t>(dtype - dlpack::kDataTypes.begin()),
                    .device = on_cpu ? HVD_CPU : tensor.device_id};
}

bool AppendCapsule(PyObject* capsule, TensorViews& views) {
  const auto* managed =
      static_cast<dlpack::ManagedTensor*>(PyCapsule_GetPointer(capsule, dlpack::kCapsuleName));
  if (managed == nullptr) return false;
  const std::optional<hvd_tensor> view = FromDlpack(managed->tensor);
  if (!view) {
    PyErr_Format(
        PyExc_ValueError, "unsupported DLPack tensor: type code %d with %d bits, on device type %d",
        managed->tensor.dtype.code, managed->tensor.dtype.bits, managed->tensor.device_type);
    return false;
  }
  views.tensors.push_back(*view);
  return true;
}

const dlpack::ExchangeTable* FindExchangeTable(PyObject* type) {
  const Ref capsule(PyObject_GetAttrString(type, "__dlpack_c_exchange_api__"));
  const auto* table = static_cast<const dlpack::ExchangeTable*>(
      capsule ? PyCapsule_GetPointer(capsule.get(), dlpack::kExchangeCapsuleName) : nullptr);
  PyErr_Clear();
  while (table != nullptr && table->major_version != dlpack::kMajorVersion) table = table->older;
  return table != nullptr && table->view != nullptr ? table : nullptr;
}

struct ExportedResult {
  dlpack::ManagedTensor managed{};
  std::shared_ptr<hvd_op> owner;
};

void DeleteUnconsumed(PyObject* capsule) {
  // A consumer renames the capsule when it takes the tensor over.
  if (PyCapsule_IsValid(capsule, dlpack::kCapsuleName) == 0) return;
  auto* managed =
      static_cast<dlpack::ManagedTensor*>(PyCapsule_GetPointer(capsule, dlpack::kCapsuleName));
  managed->deleter(managed);
}

struct ReshapedTensor {
  dlpack::ManagedTensor managed{};
  std::array<int64_t, 2> shape{};
  Ref owner;
};

std::optional<int64_t> ElementsIfContiguous(const hvd_tensor& tensor) {
  int64_t elements = 1;
  for (int dim = tensor.ndim - 1; dim >= 0; --dim) {
    const int64_t extent = tensor.shape[dim];
    const bool in_order = !tensor.strides || extent == 1 || tensor.strides[dim] == elements;
    if (!in_order || __builtin_mul_overflow(elements, extent, &elements)) return std::nullopt;
  }
  return elements;
}

}  // namespace

bool TensorReader::Append(PyObject* object, TensorViews& views) {
  if (PyCapsule_CheckExact(object)) return AppendCapsule(object, views);
  if (TryExchange(object, views)) return true;
  // Python's describe() either handles this tensor, or raises an error that says why not.
  PyErr_Clear();
  return AppendDescribed(object, views);
}

const TensorReader::KnownType& TensorReader::Know(PyObject* type) {
  for (const KnownType& known : known_types_) {
    if (known.type.get() == type) return known;
  }
  KnownType known{Share(type), FindExchangeTable(type),
                  Ref(PyObject_GetAttrString(type, "is_neg"))};
  PyErr_Clear();
  return known_types_.emplace_back(std::move(known));
}

bool TensorReader::TryExchange(PyObject* object, TensorViews& views) {
  const KnownType& known = Know(reinterpret_cast<PyObject*>(Py_TYPE(object)));
  dlpack::Tensor tensor{};
  if (known.table == nullptr || known.table->view(object, &tensor) != 0) return false;
  // PyTorch conjugates and negates lazily, and DLPack has no way to say so.
  if (tensor.data == nullptr || tensor.dtype.code == dlpack::kComplex) return false;
  if (known.is_negated) {
    const Ref negated(PyObject_CallFunctionObjArgs(known.is_negated.get(), object, nullptr));
    if (negated.get() != Py_False) return false;
  }
  const std::optional<hvd_tensor> view = FromDlpack(tensor);
  if (!view) return false;
  if (view->device != HVD_CPU && views.tensors.empty() &&
      known.table->current_stream(tensor.device_type, tensor.device_id, &views.stream) != 0) {
    return false;
  }
  views.tensors.push_back(*view);
  return true;
}

bool TensorReader::AppendDescribed(PyObject* object, TensorViews& views) {
  const Ref description(PyObject_CallFunctionObjArgs(describe_.get(), object, nullptr));
  PyObject* address = nullptr;
  PyObject* shape = nullptr;
  PyObject* strides = nullptr;
  PyObject* stream = nullptr;
  PyObject* owner = nullptr;
  hvd_tensor view{};
  if (!description || PyArg_ParseTuple(description.get(), "OOOiiOO", &address, &shape, &strides,
                                       &view.dtype, &view.device, &stream, &owner) == 0) {
    return false;
  }
  std::vector<int64_t>& dimensions = views.dimensions.emplace_back();
  if (!AppendNumbers(shape, dimensions)) return false;
  view.ndim = static_cast<int32_t>(dimensions.size());
  if (strides != Py_None) {
    if (!AppendNumbers(strides, dimensions)) return false;
    if (dimensions.size() != size_t{2} * view.ndim) {
      PyErr_SetString(PyExc_ValueError, "a tensor needs one stride for each dimension");
      return false;
    }
    view.strides = dimensions.data() + view.ndim;
  }
  view.shape = dimensions.data();
  view.data = PyLong_AsVoidPtr(address);
  if (views.tensors.empty()) views.stream = PyLong_AsVoidPtr(stream);
  views.tensors.push_back(view);
  return PyErr_Occurred() == nullptr;
}

Ref ExportResult(std::shared_ptr<hvd_op> op, const hvd_tensor& result) {
  auto* exported = new ExportedResult{.owner = std::move(op)};
  const bool on_cpu = result.device == HVD_CPU;
  exported->managed = {.tensor = {.data = result.data,
                                  .device_type = on_cpu ? dlpack::kCpu : dlpack::kCuda,
                                  .device_id = on_cpu ? 0 : result.device,
                                  .ndim = result.ndim,
                                  .dtype = dlpack::kDataTypes.at(result.dtype),
                                  .shape = result.shape,
                                  .strides = result.strides},
                       .context = exported,
                       .deleter = [](dlpack::ManagedTensor* self) {
                         delete static_cast<ExportedResult*>(self->context);
                       }};
  Ref capsule(PyCapsule_New(&exported->managed, dlpack::kCapsuleName, &DeleteUnconsumed));
  if (!capsule) delete exported;
  return capsule;
}

Ref ExportAsRows(PyObject* owner, const hvd_tensor& tensor, int64_t rows) {
  const std::optional<int64_t> elements = ElementsIfContiguous(tensor);
  if (!elements || tensor.device != HVD_CPU || (rows > 0 && *elements % rows != 0)) {
    return Share(Py_None);
  }
  auto* reshaped = new ReshapedTensor{.shape = {*elements}, .owner = Share(owner)};
  if (rows > 0) reshaped->shape = {rows, *elements / rows};
  reshaped->managed = {.tensor = {.data = tensor.data,
                                  .device_type = dlpack::kCpu,
                                  .ndim = rows > 0 ? 2 : 1,
                                  .dtype = dlpack::kDataTypes.at(tensor.dtype),
                                  .shape = reshaped->shape.data()},
                       .context = reshaped,
                       .deleter = [](dlpack::ManagedTensor* self) {
                         delete static_cast<ReshapedTensor*>(self->context);
                       }};
  Ref capsule(PyCapsule_New(&reshaped->managed, dlpack::kCapsuleName, &DeleteUnconsumed));
  if (!capsule) delete reshaped;
  return capsule;
}

}  // namespace hvd::python
