// Small helpers over Python's stable ABI.
#ifndef PLUGINS_NATIVE_PYTHON_H_
#define PLUGINS_NATIVE_PYTHON_H_

#define Py_LIMITED_API 0x030A0000
#include <Python.h>

#include <cstdint>
#include <memory>
#include <new>
#include <vector>

namespace hvd::python {

struct Release {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
// An owned reference. It may be dropped only with the GIL held.
using Ref = std::unique_ptr<PyObject, Release>;

inline Ref Share(PyObject* object) { return Ref(Py_NewRef(object)); }

template <typename Function>
auto WithoutGil(Function function) {
  // Not a scope guard: at exit, retaking the GIL unwinds a daemon thread's stack, and that would
  // abort the process inside a destructor.
  PyThreadState* thread = PyEval_SaveThread();
  auto result = function();
  PyEval_RestoreThread(thread);
  return result;
}

// A Python object that holds one C++ value.
template <typename T>
struct Box {
  PyObject header;
  T value;

  static T& Of(PyObject* object) { return reinterpret_cast<Box*>(object)->value; }

  static Ref New(PyObject* type) {
    Ref object(PyType_GenericAlloc(reinterpret_cast<PyTypeObject*>(type), 0));
    if (object) new (&Of(object.get())) T();
    return object;
  }

  static void Delete(PyObject* object) {
    const Ref type(reinterpret_cast<PyObject*>(Py_TYPE(object)));
    Of(object).~T();
    PyObject_Free(object);
  }

  // A type whose instances only this module can make.
  static Ref NewType(const char* name, PyMethodDef* methods) {
    PyType_Slot slots[] = {
        {Py_tp_dealloc, reinterpret_cast<void*>(&Delete)}, {Py_tp_methods, methods}, {0, nullptr}};
    PyType_Spec spec = {name, sizeof(Box), 0,
                        Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
    return Ref(PyType_FromSpec(&spec));
  }
};

template <typename Function>
PyCFunction AsMethod(Function* function) {
  return reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function));
}

// Here and below, false or null means that a Python exception is set.
inline bool ReadNumber(PyObject* object, int64_t& number) {
  number = PyLong_AsLongLong(object);
  return number != -1 || PyErr_Occurred() == nullptr;
}

inline bool ReadNumber(PyObject* object, int32_t& number) {
  int64_t wide = 0;
  if (!ReadNumber(object, wide)) return false;
  number = static_cast<int32_t>(wide);
  if (number != wide) PyErr_Format(PyExc_ValueError, "%R is out of range", object);
  return number == wide;
}

inline bool ReadNumber(PyObject* object, double& number) {
  number = PyFloat_AsDouble(object);
  return number != -1 || PyErr_Occurred() == nullptr;
}

template <typename Number>
bool AppendNumbers(PyObject* iterable, std::vector<Number>& numbers) {
  const Ref items(PySequence_Tuple(iterable));
  if (!items) return false;
  for (Py_ssize_t i = 0; i < PyTuple_Size(items.get()); ++i) {
    if (!ReadNumber(PyTuple_GetItem(items.get(), i), numbers.emplace_back())) return false;
  }
  return true;
}

inline Ref IntegerTuple(const int64_t* integers, Py_ssize_t count) {
  Ref tuple(PyTuple_New(count));
  for (Py_ssize_t i = 0; tuple && i < count; ++i) {
    PyObject* item = PyLong_FromLongLong(integers[i]);
    if (item == nullptr || PyTuple_SetItem(tuple.get(), i, item) != 0) return nullptr;
  }
  return tuple;
}

}  // namespace hvd::python

#endif  // PLUGINS_NATIVE_PYTHON_H_
