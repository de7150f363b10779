#include <algorithm>
#include <chrono>
#include <cmath>
#include <optional>
#include <string>
#include <utility>

#include "plugins/native/session.h"

namespace hvd::python {
namespace {

// How often a waiting thread looks for signals.
constexpr int32_t kWaitSliceMs = 100;

Session& SessionOf(const Op& op) { return Box<Session>::Of(op.session.get()); }

bool NoteLocation(const Session& session, std::span<Op* const> ops) {
  const Ref location(PyObject_CallMethod(session.hooks.get(), "caller_location", nullptr));
  const char* text = location ? PyBytes_AsString(location.get()) : nullptr;
  if (text == nullptr) return false;
  for (const Op* op : ops) hvd_op_note_location(op->submission.op.get(), text);
  return true;
}

bool OrderCurrentStream(Session& session, const Submission& submission) {
  TensorViews views;
  if (!session.reader.Append(submission.gpu_tensor.get(), views)) return false;
  const hvd_status status = hvd_op_order_stream(submission.op.get(), views.stream);
  if (status != HVD_OK) session.Raise(status);
  return status == HVD_OK;
}

PyObject* Wait(PyObject* self, PyObject* /*unused*/) {
  Op* op = &Box<Op>::Of(self);
  if (WaitForAll(SessionOf(*op), {&op, 1}) != Waited::kFinished) return nullptr;
  Py_RETURN_NONE;
}

PyObject* WaitFor(PyObject* self, PyObject* limit) {
  double seconds = 0;
  if (!ReadNumber(limit, seconds)) return nullptr;
  Op* op = &Box<Op>::Of(self);
  const Waited waited = WaitForAll(SessionOf(*op), {&op, 1}, seconds);
  if (waited == Waited::kRaised) return nullptr;
  return PyBool_FromLong(static_cast<int>(waited == Waited::kFinished));
}

PyObject* Abandon(PyObject* self, PyObject* text) {
  const char* reason = PyUnicode_AsUTF8AndSize(text, nullptr);
  if (reason == nullptr) return nullptr;
  Op& op = Box<Op>::Of(self);
  const bool abandoned =
      WithoutGil([&] { return hvd_op_abandon(op.submission.op.get(), reason) != 0; });
  // Tensors on a GPU must stay until Session::Reap() has ordered their stream.
  if (abandoned && !op.submission.gpu_tensor) op.finished = true;
  return PyBool_FromLong(static_cast<int>(abandoned));
}

PyObject* MissingRanks(PyObject* self, PyObject* /*unused*/) {
  hvd_op* op = Box<Op>::Of(self).submission.op.get();
  return PyUnicode_FromString(WithoutGil([&] { return hvd_op_missing_ranks(op); }));
}

PyObject* Poll(PyObject* self, PyObject* /*unused*/) {
  const bool finished = hvd_wait(Box<Op>::Of(self).submission.op.get(), 0) != HVD_PENDING;
  return PyBool_FromLong(static_cast<int>(finished));
}

bool ReadOutput(const Op& op, PyObject* index, hvd_tensor& output) {
  int32_t position = 0;
  if (!ReadNumber(index, position)) return false;
  const hvd_status status = hvd_op_output(op.submission.op.get(), position, &output);
  if (status != HVD_OK) SessionOf(op).Raise(status);
  return status == HVD_OK;
}

PyObject* Output(PyObject* self, PyObject* index) {
  const Op& op = Box<Op>::Of(self);
  hvd_tensor output{};
  if (!ReadOutput(op, index, output)) return nullptr;
  return ExportResult(op.submission.op, output).release();
}

PyObject* BoolsAsBytes(PyObject* self, PyObject* index) {
  const Op& op = Box<Op>::Of(self);
  hvd_tensor output{};
  if (!ReadOutput(op, index, output)) return nullptr;
  if (output.dtype != HVD_BOOL) Py_RETURN_NONE;
  output.dtype = HVD_UINT8;
  return ExportResult(op.submission.op, output).release();
}

PyObject* OutputLayout(PyObject* self, PyObject* index) {
  hvd_tensor output{};
  if (!ReadOutput(Box<Op>::Of(self), index, output)) return nullptr;
  return Py_BuildValue("NNii", PyLong_FromVoidPtr(output.data),
                       IntegerTuple(output.shape, output.ndim).release(), output.dtype,
                       output.device);
}

PyObject* ReceivedSplits(PyObject* self, PyObject* /*unused*/) {
  int32_t count = 0;
  const int64_t* splits = hvd_op_received_splits(Box<Op>::Of(self).submission.op.get(), &count);
  return IntegerTuple(splits, count).release();
}

PyObject* Value(PyObject* self, PyObject* /*unused*/) {
  return PyLong_FromLongLong(hvd_op_value(Box<Op>::Of(self).submission.op.get()));
}

}  // namespace

Op::~Op() {
  if (finished || !submission.op) return;
  SessionOf(*this).abandoned.push_back(std::move(submission));
}

Waited WaitForAll(Session& session, std::span<Op* const> ops, double seconds) {
  using Clock = std::chrono::steady_clock;
  double left_ms = std::max(seconds * 1000, 0.0);
  const auto next_slice_ms = [&] {
    return static_cast<int32_t>(std::ceil(std::min<double>(left_ms, kWaitSliceMs)));
  };
  hvd_status outcome = HVD_OK;
  std::string message;
  // Wait for the last operation first: once it is done, the earlier ones usually are too.
  std::span<Op* const> left = ops;
  const auto wait_a_slice = [&] {
    for (; !left.empty(); left = left.first(left.size() - 1)) {
      const hvd_status status = hvd_wait(left.back()->submission.op.get(), next_slice_ms());
      if (status == HVD_PENDING) return false;
      if (status != HVD_OK) {
        outcome = status;
        message = hvd_last_error();
      }
    }
    return true;
  };
  std::optional<Clock::time_point> began;  // Most waits end without a look at the clock.
  for (size_t noted = 0; !WithoutGil(wait_a_slice); noted = left.size()) {
    const Clock::time_point now = Clock::now();
    if (!began) began = now - std::chrono::milliseconds(next_slice_ms());
    left_ms = seconds * 1000 - std::chrono::duration<double, std::milli>(now - *began).count();
    if (left_ms <= 0) return Waited::kOutOfTime;
    if (PyErr_CheckSignals() != 0) return Waited::kRaised;
    if (noted != left.size() && !NoteLocation(session, left.last(1))) return Waited::kRaised;
  }
  for (Op* op : ops) {
    if (op->submission.gpu_tensor) {
      // Left unfinished, so that Session::Reap() orders its stream before its tensors are freed.
      if (outcome != HVD_OK) continue;
      if (!OrderCurrentStream(session, op->submission)) return Waited::kRaised;
    }
    op->finished = true;
  }
  if (outcome != HVD_OK) session.Raise(outcome, message.c_str());
  return outcome == HVD_OK ? Waited::kFinished : Waited::kRaised;
}

Ref NewOpType() {
  static PyMethodDef methods[] = {{"wait", Wait, METH_NOARGS, nullptr},
                                  {"wait_for", WaitFor, METH_O, nullptr},
                                  {"abandon", Abandon, METH_O, nullptr},
                                  {"missing_ranks", MissingRanks, METH_NOARGS, nullptr},
                                  {"poll", Poll, METH_NOARGS, nullptr},
                                  {"output", Output, METH_O, nullptr},
                                  {"bools_as_bytes", BoolsAsBytes, METH_O, nullptr},
                                  {"output_layout", OutputLayout, METH_O, nullptr},
                                  {"received_splits", ReceivedSplits, METH_NOARGS, nullptr},
                                  {"value", Value, METH_NOARGS, nullptr},
                                  {}};
  return Box<Op>::NewType("horovod.common._native.Op", methods);
}

}  // namespace hvd::python
