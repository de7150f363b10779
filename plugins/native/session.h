// The Python types Session and Op. horovod/common/_native.pyi documents their methods.
#ifndef PLUGINS_NATIVE_SESSION_H_
#define PLUGINS_NATIVE_SESSION_H_

#include "plugins/native/python.h"
// Python.h must come first.
#include <limits>
#include <memory>
#include <span>
#include <vector>

#include "hvd/hvd.h"
#include "plugins/native/tensors.h"

namespace hvd::python {

// An operation, with the objects whose memory it uses.
struct Submission {
  std::shared_ptr<hvd_op> op;
  Ref inputs;
  Ref outputs;
  Ref gpu_tensor;  // An input on a GPU, if any. Describing it again gives the current stream.
  void* stream = nullptr;
};

// The GIL guards both types.
struct Session {
  ~Session();

  // Sets the exception for a failed libhvd call, and returns null.
  PyObject* Raise(hvd_status status, const char* message = hvd_last_error()) const;
  // Lets go of the abandoned operations that have finished.
  void Reap();

  hvd_session* session = nullptr;
  Ref hooks;
  Ref op_type;
  TensorReader reader;
  // Unfinished operations whose Op was dropped. They keep their tensors alive.
  std::vector<Submission> abandoned;
};

struct Op {
  ~Op();

  Ref session;
  Submission submission;
  bool finished = false;
};

Ref NewSessionType();
Ref NewOpType();

enum class Waited { kFinished, kRaised, kOutOfTime };

// Waits for all of one session's `ops`, then raises the error of the first that failed.
Waited WaitForAll(Session& session, std::span<Op* const> ops,
                  double seconds = std::numeric_limits<double>::infinity());

}  // namespace hvd::python

#endif  // PLUGINS_NATIVE_SESSION_H_
