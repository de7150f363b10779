#ifndef PLUGINS_NATIVE_SIGTERM_H_
#define PLUGINS_NATIVE_SIGTERM_H_

#include <sys/types.h>

namespace hvd::python {

// Installs a handler that passes SIGTERM on to `supervisor`. A SIGTERM from the supervisor still
// ends this process; a Python handler could not see the sender. Does nothing if the program handles
// or ignores SIGTERM.
void ForwardSigtermTo(pid_t supervisor);

}  // namespace hvd::python

#endif  // PLUGINS_NATIVE_SIGTERM_H_
