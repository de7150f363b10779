// horovod.common._native: libhvd for Python, with no framework's headers.
#include <utility>

#include "plugins/native/guards.h"
#include "plugins/native/session.h"
#include "plugins/native/sigterm.h"

namespace hvd::python {
namespace {

// Runs Python's signal handlers while hvd_init() waits. If one raises, its exception stays set.
int CheckSignals(void* /*context*/) {
  const PyGILState_STATE gil = PyGILState_Ensure();
  const bool interrupted = PyErr_Occurred() != nullptr || PyErr_CheckSignals() != 0;
  PyGILState_Release(gil);
  return static_cast<int>(interrupted);
}

PyObject* Init(PyObject* module, PyObject* args) {
  PyObject* hooks = nullptr;
  PyObject* chosen_ranks = nullptr;
  if (PyArg_ParseTuple(args, "OO", &hooks, &chosen_ranks) == 0) return nullptr;
  std::vector<int32_t> ranks;
  if (!AppendNumbers(chosen_ranks, ranks)) return nullptr;

  const Ref type(PyObject_GetAttrString(module, "Session"));
  Ref object = type ? Box<Session>::New(type.get()) : nullptr;
  if (!object) return nullptr;
  Session& session = Box<Session>::Of(object.get());
  session.hooks = Share(hooks);
  session.op_type = Ref(PyObject_GetAttrString(module, "Op"));
  Ref describe(session.op_type ? PyObject_GetAttrString(hooks, "describe") : nullptr);
  if (!describe) return nullptr;
  session.reader = TensorReader(std::move(describe));

  const hvd_init_options options = {.struct_size = sizeof(hvd_init_options),
                                    .ranks = ranks.empty() ? nullptr : ranks.data(),
                                    .rank_count = static_cast<int32_t>(ranks.size()),
                                    .interrupted = &CheckSignals};
  const hvd_status status = WithoutGil([&] { return hvd_init(&options, &session.session); });
  if (PyErr_Occurred() != nullptr) return nullptr;
  return status == HVD_OK ? object.release() : session.Raise(status);
}

PyObject* ForwardSigterm(PyObject* /*module*/, PyObject* pid) {
  int32_t supervisor = 0;
  if (!ReadNumber(pid, supervisor)) return nullptr;
  ForwardSigtermTo(supervisor);
  Py_RETURN_NONE;
}

PyObject* AnnounceSigterm(PyObject* /*module*/, PyObject* descriptor) {
  int32_t pipe = 0;
  if (!ReadNumber(descriptor, pipe)) return nullptr;
  AnnounceSigtermOn(pipe);
  Py_RETURN_NONE;
}

PyObject* EndBySigterm(PyObject* /*module*/, PyObject* /*unused*/) { DieOfSigterm(); }

PyObject* Version(PyObject* /*module*/, PyObject* /*unused*/) {
  return PyUnicode_FromString(hvd_version());
}

PyObject* CudaBuilt(PyObject* /*module*/, PyObject* /*unused*/) {
  return PyBool_FromLong(hvd_cuda_built());
}

PyObject* NcclVersion(PyObject* /*module*/, PyObject* /*unused*/) {
  return PyLong_FromLong(hvd_nccl_version());
}

bool AddType(PyObject* module, const char* name, const Ref& type) {
  return type && PyModule_AddObjectRef(module, name, type.get()) == 0;
}

int AddTypes(PyObject* module) {
  const bool added =
      AddType(module, "Session", NewSessionType()) && AddType(module, "Op", NewOpType());
  return added ? 0 : -1;
}

}  // namespace

// NOLINTNEXTLINE: Python looks for this name.
extern "C" HVD_API PyObject* PyInit__native() {
  static PyMethodDef functions[] = {{"init", Init, METH_VARARGS, nullptr},
                                    {"forward_sigterm", ForwardSigterm, METH_O, nullptr},
                                    {"announce_sigterm", AnnounceSigterm, METH_O, nullptr},
                                    {"die_of_sigterm", EndBySigterm, METH_NOARGS, nullptr},
                                    {"survey", Survey, METH_VARARGS, nullptr},
                                    {"version", Version, METH_NOARGS, nullptr},
                                    {"cuda_built", CudaBuilt, METH_NOARGS, nullptr},
                                    {"nccl_version", NcclVersion, METH_NOARGS, nullptr},
                                    {}};
  static PyModuleDef_Slot slots[] = {{Py_mod_exec, reinterpret_cast<void*>(&AddTypes)}, {}};
  static PyModuleDef definition = {.m_base = PyModuleDef_HEAD_INIT,
                                   .m_name = "horovod.common._native",
                                   .m_methods = functions,
                                   .m_slots = slots};
  return PyModuleDef_Init(&definition);
}

}  // namespace hvd::python
