#include "plugins/native/session.h"

#include <cstring>
#include <utility>

#include "plugins/native/guards.h"
#include "plugins/native/messages.h"

namespace hvd::python {
namespace {

// The positions of the arguments of submit() and run(). Those from kReduceOp on are optional.
enum Argument {
  kKind,
  kInputs,
  kOutputs,
  kName,
  kProcessSet,
  kReduceOp,
  kPrescale,
  kPostscale,
  kRootRank,
  kValues,
  kJoinDevice,
  kArgumentCount
};

bool ReadName(PyObject* object, const char*& name) {
  if (object == Py_None) return true;
  if (!PyUnicode_Check(object)) {
    PyErr_Format(PyExc_TypeError, "a collective's name must be a string, not %R", object);
    return false;
  }
  Py_ssize_t size = 0;
  name = PyUnicode_AsUTF8AndSize(object, &size);
  if (name == nullptr) return false;
  if (std::strlen(name) != size) {
    PyErr_Format(PyExc_ValueError, "the name %R holds a NUL character", object);
    return false;
  }
  if (size == 0) name = nullptr;
  return true;
}

bool ReadSettings(std::span<PyObject* const> args, hvd_request& request) {
  const auto read = [&](Argument position, auto& number) {
    return position >= args.size() || ReadNumber(args[position], number);
  };
  if (args[kProcessSet] == Py_None) {
    PyErr_SetString(PyExc_ValueError,
                    "the process set is not registered: pass it to init() or add_process_set()");
    return false;
  }
  return read(kKind, request.kind) && ReadName(args[kName], request.name) &&
         read(kProcessSet, request.process_set) && read(kReduceOp, request.reduce_op) &&
         read(kPrescale, request.prescale) && read(kPostscale, request.postscale) &&
         read(kRootRank, request.root_rank) && read(kJoinDevice, request.join_device);
}

// Reads None, a tensor or a list of them. Returns an object that keeps their memory alive.
Ref ReadTensors(TensorReader& reader, PyObject* tensors, TensorViews& views) {
  if (tensors == Py_None) return Share(tensors);
  if (!PyList_CheckExact(tensors)) return reader.Append(tensors, views) ? Share(tensors) : nullptr;
  Ref group(PyList_AsTuple(tensors));  // The caller may go on to change its list.
  if (!group) return nullptr;
  const Py_ssize_t count = PyTuple_Size(group.get());
  views.tensors.reserve(count);
  for (Py_ssize_t i = 0; i < count; ++i) {
    if (!reader.Append(PyTuple_GetItem(group.get(), i), views)) return nullptr;
  }
  return group;
}

Ref Start(PyObject* self, std::span<PyObject* const> args, uint32_t flags) {
  if (args.size() < kReduceOp || args.size() > kArgumentCount) {
    PyErr_Format(PyExc_TypeError, "expected %d to %d arguments", kReduceOp, kArgumentCount);
    return nullptr;
  }
  Session& session = Box<Session>::Of(self);
  if (!session.abandoned.empty()) session.Reap();
  hvd_request request{.struct_size = sizeof(hvd_request),
                      .prescale = 1,
                      .postscale = 1,
                      .join_device = HVD_CPU,
                      .flags = flags};
  if (!ReadSettings(args, request)) return nullptr;

  std::vector<int64_t> values;
  if (args.size() > kValues && args[kValues] != Py_None) {
    values.reserve(1);  // data() must not be null for an empty list, as null means no list.
    if (!AppendNumbers(args[kValues], values)) return nullptr;
    request.values = values.data();
    request.value_count = static_cast<int32_t>(values.size());
  }

  Ref object = Box<Op>::New(session.op_type.get());
  if (!object) return nullptr;
  Op& op = Box<Op>::Of(object.get());
  op.session = Share(self);
  Submission& submission = op.submission;
  TensorViews inputs;
  TensorViews outputs;
  submission.inputs = ReadTensors(session.reader, args[kInputs], inputs);
  if (!submission.inputs) return nullptr;
  request.tensor_count = static_cast<int32_t>(inputs.tensors.size());
  request.inputs = inputs.tensors.data();
  request.stream = submission.stream = inputs.stream;
  if (args[kOutputs] == args[kInputs]) {
    request.outputs = request.inputs;
  } else if (args[kOutputs] != Py_None) {
    submission.outputs = ReadTensors(session.reader, args[kOutputs], outputs);
    if (!submission.outputs) return nullptr;
    if (outputs.tensors.size() != inputs.tensors.size()) {
      PyErr_SetString(PyExc_ValueError, "a collective needs as many outputs as inputs");
      return nullptr;
    }
    request.outputs = outputs.tensors.data();
  }
  if (!inputs.tensors.empty() && inputs.tensors[0].device != HVD_CPU) {
    const bool grouped = PyList_CheckExact(args[kInputs]);
    submission.gpu_tensor =
        Share(grouped ? PyTuple_GetItem(submission.inputs.get(), 0) : args[kInputs]);
  }

  hvd_op* submitted = nullptr;
  const hvd_status status = hvd_submit(session.session, &request, &submitted);
  if (status != HVD_OK) return Ref(session.Raise(status));
  submission.op.reset(submitted, &hvd_op_free);
  return object;
}

PyObject* Submit(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  return Start(self, {args, args + count}, 0).release();
}

PyObject* Begin(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  return Start(self, {args, args + count}, HVD_WILL_WAIT).release();
}

PyObject* Run(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  Ref object = Start(self, {args, args + count}, HVD_WILL_WAIT);
  if (!object) return nullptr;
  Op* op = &Box<Op>::Of(object.get());
  const Waited waited = WaitForAll(Box<Session>::Of(self), {&op, 1});
  return waited == Waited::kFinished ? object.release() : nullptr;
}

PyObject* AsRows(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  if (count < 1 || count > 2) return PyErr_Format(PyExc_TypeError, "expected 1 or 2 arguments");
  int64_t rows = 0;
  if (count == 2 && !ReadNumber(args[1], rows)) return nullptr;
  TensorViews views;
  if (PyList_CheckExact(args[0]) || !Box<Session>::Of(self).reader.Append(args[0], views)) {
    PyErr_Clear();  // The caller's other way says what is wrong with the tensor.
    Py_RETURN_NONE;
  }
  return ExportAsRows(args[0], views.tensors.front(), rows).release();
}

PyObject* WaitAll(PyObject* self, PyObject* iterable) {
  Session& session = Box<Session>::Of(self);
  const Ref objects(PySequence_Tuple(iterable));
  if (!objects) return nullptr;
  std::vector<Op*> ops(PyTuple_Size(objects.get()));
  for (Py_ssize_t i = 0; i < ops.size(); ++i) {
    PyObject* object = PyTuple_GetItem(objects.get(), i);
    if (reinterpret_cast<PyObject*>(Py_TYPE(object)) != session.op_type.get()) {
      return PyErr_Format(PyExc_TypeError, "%R is not an Op", object);
    }
    ops[i] = &Box<Op>::Of(object);
  }
  if (WaitForAll(session, ops) != Waited::kFinished) return nullptr;
  Py_RETURN_NONE;
}

// Runs a call that may block, and returns None or raises.
template <typename Call>
PyObject* CallBlocking(PyObject* self, Call call) {
  const Session& session = Box<Session>::Of(self);
  const hvd_status status = WithoutGil([&] { return call(session.session); });
  if (status != HVD_OK) return session.Raise(status);
  Py_RETURN_NONE;
}

PyObject* Shutdown(PyObject* self, PyObject* /*unused*/) {
  Ref none(CallBlocking(self, [](hvd_session* session) {
    hvd_shutdown(session);
    return HVD_OK;
  }));
  Box<Session>::Of(self).Reap();
  return none.release();
}

PyObject* Check(PyObject* self, PyObject* /*unused*/) {
  return CallBlocking(self, &hvd_session_check);
}

PyObject* StartTimeline(PyObject* self, PyObject* args) {
  const char* path = nullptr;
  int mark_cycles = 0;
  if (PyArg_ParseTuple(args, "yp", &path, &mark_cycles) == 0) return nullptr;
  return CallBlocking(
      self, [&](hvd_session* session) { return hvd_start_timeline(session, path, mark_cycles); });
}

PyObject* StopTimeline(PyObject* self, PyObject* /*unused*/) {
  return CallBlocking(self, &hvd_stop_timeline);
}

PyObject* Topology(PyObject* self, PyObject* /*unused*/) {
  const hvd_topology& topology = *hvd_session_topology(Box<Session>::Of(self).session);
  const int64_t fields[] = {topology.rank,           topology.size,       topology.local_rank,
                            topology.local_size,     topology.cross_rank, topology.cross_size,
                            topology.is_homogeneous, topology.host_count, topology.generation};
  return IntegerTuple(fields, std::size(fields)).release();
}

PyObject* ReportedEnd(PyObject* self, PyObject* /*unused*/) {
  return PyBool_FromLong(hvd_session_reported_end(Box<Session>::Of(self).session));
}

PyObject* HostUpdates(PyObject* self, PyObject* /*unused*/) {
  return PyLong_FromUnsignedLong(hvd_host_updates(Box<Session>::Of(self).session));
}

PyObject* Address(PyObject* self, PyObject* /*unused*/) {
  return PyLong_FromVoidPtr(Box<Session>::Of(self).session);
}

}  // namespace

Session::~Session() {
  if (session != nullptr) hvd_session_free(session);
}

PyObject* Session::Raise(hvd_status status, const char* message) const {
  const Ref error(PyObject_CallMethod(hooks.get(), "error_for", "iy", status, message));
  if (error) PyErr_SetObject(reinterpret_cast<PyObject*>(Py_TYPE(error.get())), error.get());
  return nullptr;
}

void Session::Reap() {
  // Dropping a tensor can run Python code, which may abandon further operations.
  for (Submission& submission : std::exchange(abandoned, {})) {
    hvd_op* op = submission.op.get();
    // A stream that is being captured can't be ordered yet, and until then the tensors must stay.
    if (hvd_wait(op, 0) == HVD_PENDING ||
        (submission.gpu_tensor && hvd_op_order_stream(op, submission.stream) == HVD_UNSUPPORTED)) {
      abandoned.push_back(std::move(submission));
    }
  }
}

Ref NewSessionType() {
  static PyMethodDef methods[] = {{"submit", AsMethod(Submit), METH_FASTCALL, nullptr},
                                  {"begin", AsMethod(Begin), METH_FASTCALL, nullptr},
                                  {"as_rows", AsMethod(AsRows), METH_FASTCALL, nullptr},
                                  {"run", AsMethod(Run), METH_FASTCALL, nullptr},
                                  {"wait_all", WaitAll, METH_O, nullptr},
                                  {"send", AsMethod(Send), METH_FASTCALL, nullptr},
                                  {"receive", AsMethod(Receive), METH_FASTCALL, nullptr},
                                  {"shutdown", Shutdown, METH_NOARGS, nullptr},
                                  {"check", Check, METH_NOARGS, nullptr},
                                  {"reported_end", ReportedEnd, METH_NOARGS, nullptr},
                                  {"start_timeline", StartTimeline, METH_VARARGS, nullptr},
                                  {"stop_timeline", StopTimeline, METH_NOARGS, nullptr},
                                  {"topology", Topology, METH_NOARGS, nullptr},
                                  {"host_updates", HostUpdates, METH_NOARGS, nullptr},
                                  {"address", Address, METH_NOARGS, nullptr},
                                  {"scan_inputs", ScanInputs, METH_O, nullptr},
                                  {"vitals", Vitals, METH_NOARGS, nullptr},
                                  {"report_findings", ReportFindings, METH_VARARGS, nullptr},
                                  {}};
  return Box<Session>::NewType("horovod.common._native.Session", methods);
}

}  // namespace hvd::python
