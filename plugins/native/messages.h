// Session.send() and Session.receive(). horovod/common/_native.pyi documents them.
#ifndef PLUGINS_NATIVE_MESSAGES_H_
#define PLUGINS_NATIVE_MESSAGES_H_

#include "plugins/native/python.h"

namespace hvd::python {

PyObject* Send(PyObject* self, PyObject* const* args, Py_ssize_t count);
PyObject* Receive(PyObject* self, PyObject* const* args, Py_ssize_t count);

}  // namespace hvd::python

#endif  // PLUGINS_NATIVE_MESSAGES_H_
