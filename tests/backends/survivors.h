#ifndef HVD_TESTS_BACKENDS_SURVIVORS_H_
#define HVD_TESTS_BACKENDS_SURVIVORS_H_

#include "tests/backends/conformance.h"

namespace hvd {

// Kills or stops one of three sites at various moments of small and large allreduces. The others
// must get out by an abort, and leave no descriptor open.
void CheckSurvivors(const BackendFactory& make);

}  // namespace hvd

#endif  // HVD_TESTS_BACKENDS_SURVIVORS_H_
