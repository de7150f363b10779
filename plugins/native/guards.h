// hvd/guards.h for Python. horovod/common/_native.pyi documents the calls.
#ifndef PLUGINS_NATIVE_GUARDS_H_
#define PLUGINS_NATIVE_GUARDS_H_

#include "plugins/native/python.h"

namespace hvd::python {

PyObject* Survey(PyObject* module, PyObject* args);

// Methods of Session.
PyObject* ScanInputs(PyObject* self, PyObject* bytes);
PyObject* Vitals(PyObject* self, PyObject* unused);
PyObject* ReportFindings(PyObject* self, PyObject* args);

}  // namespace hvd::python

#endif  // PLUGINS_NATIVE_GUARDS_H_
