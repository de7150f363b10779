#include "plugins/native/guards.h"

#include "hvd/guards.h"
#include "plugins/native/session.h"

namespace hvd::python {

PyObject* Survey(PyObject* /*module*/, PyObject* args) {
  // Below this, giving up the GIL could cost more than the work.
  constexpr Py_ssize_t kLongBytes = 64 << 10;
  PyObject* address = nullptr;
  Py_ssize_t bytes = 0;
  int dtype = 0;
  if (PyArg_ParseTuple(args, "Oni", &address, &bytes, &dtype) == 0) return nullptr;
  const void* data = PyLong_AsVoidPtr(address);
  if (PyErr_Occurred() != nullptr) return nullptr;
  uint64_t checksum = 0;
  const auto survey = [&] { return hvd_survey(data, bytes, dtype, &checksum); };
  const int finite = bytes < kLongBytes ? survey() : WithoutGil(survey);
  return Py_BuildValue("KO", checksum, finite != 0 ? Py_True : Py_False);
}

PyObject* ScanInputs(PyObject* self, PyObject* bytes) {
  int64_t limit = 0;
  if (!ReadNumber(bytes, limit)) return nullptr;
  hvd_scan_inputs(Box<Session>::Of(self).session, limit);
  Py_RETURN_NONE;
}

PyObject* Vitals(PyObject* self, PyObject* /*unused*/) {
  hvd_session* session = Box<Session>::Of(self).session;
  const Ref sightings(PyList_New(0));
  for (hvd_sighting it{}; sightings && hvd_take_sightings(session, &it, 1) > 0;) {
    const Ref pair(Py_BuildValue("KL", reinterpret_cast<uintptr_t>(it.data), it.elements));
    if (!pair || PyList_Append(sightings.get(), pair.get()) != 0) return nullptr;
  }
  const hvd_vitals vitals = hvd_session_vitals(session);
  return Py_BuildValue("LddO", vitals.joins, vitals.waited_seconds, vitals.scanned_seconds,
                       sightings.get());
}

PyObject* ReportFindings(PyObject* self, PyObject* args) {
  hvd_findings it{};
  if (PyArg_ParseTuple(args, "IIffy", &it.replica_differences, &it.non_finite, &it.straggler_cost,
                       &it.link_cost, &it.latest) == 0) {
    return nullptr;
  }
  hvd_report_findings(Box<Session>::Of(self).session, &it);
  Py_RETURN_NONE;
}

}  // namespace hvd::python
