#ifndef PLUGINS_NATIVE_SIGTERM_H_
#define PLUGINS_NATIVE_SIGTERM_H_

#include <sys/types.h>

namespace hvd::python {

// Installs a handler that passes SIGTERM on to `supervisor`. A SIGTERM from the supervisor still
// ends this process; a Python handler could not see the sender. Does nothing if the program handles
// or ignores SIGTERM.
void ForwardSigtermTo(pid_t supervisor);

// Likewise, but the handler writes a byte to `pipe`: 'F' if it has forwarded the signal, and
// otherwise 'T'. After a 'T' the process runs on, and the reader must call DieOfSigterm().
void AnnounceSigtermOn(int pipe);
[[noreturn]] void DieOfSigterm();

}  // namespace hvd::python

#endif  // PLUGINS_NATIVE_SIGTERM_H_
