#include "plugins/native/messages.h"

#include "plugins/native/session.h"

namespace hvd::python {
namespace {

PyObject* StartMessage(PyObject* self, std::span<PyObject* const> args,
                       decltype(&hvd_send) submit) {
  enum { kTensor, kPeer, kTag, kLabel, kSet, kCount };
  if (args.size() != kCount) return PyErr_Format(PyExc_TypeError, "expected %d arguments", kCount);
  Session& session = Box<Session>::Of(self);
  if (!session.abandoned.empty()) session.Reap();
  hvd_message message{.struct_size = sizeof(hvd_message), .name = PyBytes_AsString(args[kLabel])};
  TensorViews views;
  if (message.name == nullptr || !ReadNumber(args[kPeer], message.peer) ||
      !ReadNumber(args[kTag], message.tag) || !ReadNumber(args[kSet], message.process_set) ||
      !session.reader.Append(args[kTensor], views)) {
    return nullptr;
  }
  message.tensor = views.tensors.data();
  message.stream = views.stream;

  Ref object = Box<Op>::New(session.op_type.get());
  if (!object) return nullptr;
  Op& op = Box<Op>::Of(object.get());
  op.session = Share(self);
  Submission& submission = op.submission;
  submission.inputs = Share(args[kTensor]);
  submission.stream = views.stream;
  if (message.tensor->device != HVD_CPU) submission.gpu_tensor = Share(args[kTensor]);

  hvd_op* submitted = nullptr;
  const hvd_status status = submit(session.session, &message, &submitted);
  if (status != HVD_OK) return session.Raise(status);
  submission.op.reset(submitted, &hvd_op_free);
  return object.release();
}

}  // namespace

PyObject* Send(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  return StartMessage(self, {args, args + count}, &hvd_send);
}

PyObject* Receive(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  return StartMessage(self, {args, args + count}, &hvd_receive);
}

}  // namespace hvd::python
