#ifndef HVD_LAUNCHER_SYSTEM_PYTHON_H_
#define HVD_LAUNCHER_SYSTEM_PYTHON_H_

#include <string>
#include <vector>

namespace hvd::launcher {

// The Python that this program was installed for, or else the one on PATH.
std::string OwnPython();
// Runs a module with it. Returns an exit code, if that can't be done.
int BecomePython(const char* module, const std::vector<std::string>& arguments);

}  // namespace hvd::launcher

#endif  // HVD_LAUNCHER_SYSTEM_PYTHON_H_
