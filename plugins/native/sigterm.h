#ifndef PLUGINS_NATIVE_SIGTERM_H_
#define PLUGINS_NATIVE_SIGTERM_H_

#include <sys/types.h>

namespace hvd::python {

// From now on SIGTERM goes on to `supervisor`. It still ends this process if the supervisor sent
// it, which Python's handlers could not tell. Does nothing if the signal is handled or ignored.
void ForwardSigtermTo(pid_t supervisor);

}  // namespace hvd::python

#endif  // PLUGINS_NATIVE_SIGTERM_H_
